"""Passes that make any program simpler, whatever its launch and its device."""
