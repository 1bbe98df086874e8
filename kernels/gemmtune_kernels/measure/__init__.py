"""Verifying, timing and choosing kernels. Importing the search does not need CuPy."""
