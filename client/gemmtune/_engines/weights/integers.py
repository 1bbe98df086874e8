"""Integers with a scale for each group: AWQ, GPTQ and compressed-tensors."""

from typing import Any

import torch
from torch import Tensor

from gemmtune._engines import repacking
from gemmtune._engines.repacking import K_AXIS, N_AXIS, Codes
from gemmtune._engines.takeover import Left
from gemmtune._engines.weights.loaded import Loaded
from gemmtune_kernels.checkpoints.integer_tensors import AWQ_ORDER, WEIGHT_TYPES
from gemmtune_kernels.formats.w4a8 import W4A8Weight
from gemmtune_kernels.formats.w4a16 import Int4Weight
from gemmtune_kernels.formats.weight import Weight


def awq(loaded: Loaded) -> Weight:
    config = loaded.method.quant_config
    if config.weight_bits != 4:
        raise Left(f"gemmtune does not read {config.weight_bits}-bit AWQ")
    codes, zeros = (Codes(loaded[name].mT, N_AXIS, 4, AWQ_ORDER) for name in ("qweight", "qzeros"))
    return _weight(loaded, codes, loaded["scales"].mT, zeros, None, config.group_size)


def gptq(loaded: Loaded) -> Weight:
    """Servers take only symmetric GPTQ, and ignore the zero points."""
    config = loaded.method.quant_config
    if not config.is_sym:
        raise Left("it is asymmetric GPTQ")
    codes = Codes(loaded["qweight"].mT, K_AXIS, config.quant_type.size_bits)
    g_idx = loaded["g_idx"] if config.desc_act else None
    return _weight(loaded, codes, loaded["scales"].mT, None, g_idx, config.group_size)


def pack_quantized(loaded: Loaded, bits: int) -> Weight:
    scheme = loaded.method
    codes = Codes(loaded["weight_packed"], K_AXIS, bits)
    zeros = None if scheme.symmetric else Codes(loaded["weight_zero_point"], N_AXIS, bits)
    g_idx = loaded.get("weight_g_idx")
    return _weight(loaded, codes, loaded["weight_scale"], zeros, g_idx, scheme.group_size)


def pack_quantized_experts(loaded: Loaded, scheme: Any, *, symmetric: bool) -> Weight:
    """`scheme` has `num_bits`, `group_size` and `actorder`."""

    def as_stored(name: str) -> Tensor:
        is_transposed = getattr(loaded.layer, loaded.prefix + name).is_transposed
        return loaded[name].mT if is_transposed else loaded[name]

    bits = scheme.num_bits
    codes = Codes(as_stored("weight_packed"), K_AXIS, bits)
    zeros = None if symmetric else Codes(as_stored("weight_zero_point"), N_AXIS, bits)
    g_idx = loaded["weight_g_idx"] if scheme.actorder == "group" else None
    return _weight(loaded, codes, as_stored("weight_scale"), zeros, g_idx, scheme.group_size)


def w4afp8(loaded: Loaded) -> Weight:
    """`w4a8` takes only bf16 tokens, so those of an fp16 model stay in 16 bits."""
    codes = Codes(loaded["weight_packed"], K_AXIS)
    scales = loaded["weight_scale"].to(loaded.layer.params_dtype)  # SGLang loads them as fp32.
    kind = W4A8Weight if scales.dtype is torch.bfloat16 else Int4Weight
    group_size = loaded.method.group_size
    return repacking.integer_weight(kind, codes, scales, None, None, group_size, loaded.gated)


def _weight(
    loaded: Loaded,
    codes: Codes,
    scales: Tensor,
    zeros: Codes | None,
    g_idx: Tensor | None,
    group_size: int | None,
) -> Weight:
    if codes.bits not in WEIGHT_TYPES:
        raise Left(f"gemmtune has no kernel for {codes.bits}-bit integers")
    groups = scales.shape[K_AXIS]
    if groups == 1:
        group_size = g_idx = None
    elif g_idx is not None and group_size and (groups - 1) * group_size >= g_idx.shape[K_AXIS]:
        raise Left("its groups are in activation order, and so span the ranks")
    kind = WEIGHT_TYPES[codes.bits]
    return repacking.integer_weight(kind, codes, scales, zeros, g_idx, group_size, loaded.gated)
