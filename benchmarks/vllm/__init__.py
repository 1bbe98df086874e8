"""vLLM with and without gemmtune, on random weights of real sizes: `python -m benchmarks.vllm`.

An engine's process is `steps`, which times the GPU, or `serving`, which times `vllm serve` by the
wall's clock.
"""
