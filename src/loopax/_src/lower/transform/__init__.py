"""Rewrites that fit maps to a machine. Each is told where to apply, by the scheduler."""
