"""SGLang with and without gemmtune, on random weights: `python -m benchmarks.sglang`."""
