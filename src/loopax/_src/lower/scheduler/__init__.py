"""Decides where lanes and threads go."""
