"""The one library of array operations, which NumPy code and jaxprs share. Start at lazy.py."""
