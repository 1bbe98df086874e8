"""Quantised weights and activations, in the forms that the kernels read."""

from gemmtune_kernels.weights.activations import Fp8Activations, quantise_activations
from gemmtune_kernels.weights.checkpoints import (
    from_awq,
    from_compressed_tensors,
    from_fp8,
    from_gptq,
)
from gemmtune_kernels.weights.fp8 import Fp8Weight
from gemmtune_kernels.weights.gating import interleave_gate_up
from gemmtune_kernels.weights.int4 import Int4Weight
from gemmtune_kernels.weights.quantised import QuantisedWeight

__all__ = [
    "Fp8Activations",
    "Fp8Weight",
    "Int4Weight",
    "QuantisedWeight",
    "from_awq",
    "from_compressed_tensors",
    "from_fp8",
    "from_gptq",
    "interleave_gate_up",
    "quantise_activations",
]
