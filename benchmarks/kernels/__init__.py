"""Tuned kernels against cuBLAS and their peers: `python -m benchmarks.kernels [SECTION ...]`.

Each problem is tuned through the embedded service. What was stored is then timed afresh through
the client, with PDL off, on random data, in a CUDA graph over 200 MB or more of weight copies.
Contenders are interleaved, and each one's output is checked element by element. Times are
medians, and ratios are geometric means over layers.

"stored" is the winner among all installed backends, "own" the best of our own kernels, and "read" a
kernel that only reads the weights. Humming, DeepGEMM and vLLM join in where they are installed.
"""
