"""The GEMM library: problems, kernel families, planning and measurement."""
