"""Quantised weights and activations, in the forms that the kernels read."""
