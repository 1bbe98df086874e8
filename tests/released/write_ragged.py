"""Writes FP8 weights whose k is no multiple of 16. It imports commit e71e743: see README.md."""

import sys

import torch

import gemmtune
from gemmtune.torch import TunedLinear

N, K = 3, 136

if __name__ == "__main__":
    torch.manual_seed(0)
    client, saved = gemmtune.Client(None, device="h100", cache_dir=False), {}
    for scaling in ("tensor", "channel", "block"):
        weight = gemmtune.Fp8Weight.quantise(torch.randn(N, K), scaling=scaling)
        state = TunedLinear(client, weight).state_dict()
        saved[scaling] = {"state_dict": state, "values": weight.dequantise()}
        weight.save(f"{sys.argv[1]}/{scaling}.npz")
    torch.save(saved, f"{sys.argv[1]}/layers.pt")
