"""FP8 and int8, which a server holds as plain matrices with scales beside them."""

import torch
from torch import Tensor

from gemmtune._engines import repacking
from gemmtune._engines.takeover import Left
from gemmtune._engines.weights.loaded import Loaded
from gemmtune_kernels.formats.fp8 import Fp8Weight
from gemmtune_kernels.formats.int8 import Int8Weight
from gemmtune_kernels.formats.scaled import ScaledWeight, Tokens
from gemmtune_kernels.formats.weight import Weight
from gemmtune_kernels.values.layout import FP8_BLOCK, Scaling


def fp8(loaded: Loaded) -> Weight:
    return _weight(Fp8Weight, loaded, _quantised_tokens(loaded))


def weight_only_fp8(loaded: Loaded) -> Weight:
    return _weight(Fp8Weight, loaded, Tokens.UNQUANTISED)


def int8(loaded: Loaded) -> Weight:
    method = loaded.method
    if not (method.input_quant.symmetric if loaded.prefix else method.input_symmetric):
        raise Left("its tokens have zero points")
    return symmetric_int8(loaded)


def symmetric_int8(loaded: Loaded) -> Weight:
    return _weight(Int8Weight, loaded, _quantised_tokens(loaded))


def _quantised_tokens(loaded: Loaded) -> Tokens:
    if loaded.get("input_scale") is not None:
        return Tokens.STATIC
    return Tokens.DYNAMIC_UE8M0 if loaded.scale_format == "ue8m0" else Tokens.DYNAMIC


def _weight(kind: type[ScaledWeight], loaded: Loaded, tokens: Tokens) -> Weight:
    matrix, block = loaded["weight"], getattr(loaded.method, "weight_block_size", None)
    kind.format.require_elements("its weight", matrix)
    scales = loaded[
        "weight_scale" if loaded.get("weight_scale_inv") is None else "weight_scale_inv"
    ]
    if block and list(block) != [FP8_BLOCK, FP8_BLOCK]:
        raise Left(f"gemmtune has no kernel for FP8 blocks of {list(block)}")
    scaling = Scaling.BLOCK if block else Scaling.CHANNEL
    if scales.ndim < matrix.ndim and scales.shape != matrix.shape[:-1]:
        # Projections that were merged on disk have one scale, and the others are marked as unset.
        scales, scaling = torch.where(_is_unset(scales), scales.max(), scales), Scaling.TENSOR
    if _is_unset(scales).any():  # SGLang's Llama looks for a block's scales under another name.
        raise Left("the server did not load its scales, so its outputs will be wrong")
    input_scales = loaded["input_scale"] if tokens is Tokens.STATIC else None
    return repacking.byte_weight(
        kind, matrix, scales, scaling, loaded.widths, tokens, input_scales, loaded.gated
    )


def _is_unset(scales: Tensor) -> Tensor:
    """A server fills them with the least fp32 before it loads any."""
    return scales.float() <= torch.finfo(torch.float32).min
