"""Compiles CUDA C++ to PTX, and reads the C++ types that PTX has lost."""
