"""Compiling, loading and launching. With `measure`, this is all that touches CUDA."""
