"""NVFP4 and MXFP4, with two codes in each byte. Tokens stay in 16 bits, and need no scales."""

from typing import NamedTuple

import torch
from torch import Tensor

from gemmtune._engines import repacking
from gemmtune._engines.repacking import K_AXIS, N_AXIS, Codes
from gemmtune._engines.takeover import Left
from gemmtune._engines.weights.loaded import Loaded
from gemmtune_kernels.formats.mxfp4 import MXFP4
from gemmtune_kernels.formats.weight import Weight
from gemmtune_kernels.values.rounding import round_up


class Unpadded(NamedTuple):
    """A rank's experts, before the server padded them for whichever kernel it chose."""

    hidden: int
    inner: int

    def n_and_k(self, gated: bool) -> tuple[int, int]:
        """Of one projection."""
        inner = round_up(self.inner, MXFP4.group_size)
        return (inner, self.hidden) if gated else (self.hidden, inner)


def compressed_nvfp4(loaded: Loaded) -> Weight:
    return _nvfp4(loaded, loaded["weight_packed"], 1 / loaded["weight_global_scale"])


def modelopt_nvfp4(loaded: Loaded) -> Weight:
    if loaded.get("pre_quant_scale") is not None:
        raise Left("its tokens are scaled for AWQ first")
    return _nvfp4(loaded, loaded["weight"], loaded["weight_scale_2"])


def compressed_mxfp4(loaded: Loaded) -> Weight:
    codes = Codes(loaded["weight_packed"], K_AXIS)
    return repacking.mxfp4_weight(codes, loaded["weight_scale"], loaded.gated)


def compressed_mxfp4_experts(loaded: Loaded, sizes: Unpadded) -> Weight:
    return _mxfp4_experts(loaded, loaded["weight_packed"], sizes, alternates=False)


def gpt_oss_experts(loaded: Loaded, sizes: Unpadded, bias_name: str) -> Weight:
    """The rows of gate and up take turns. Of down's bias, all ranks but the first hold zeros."""
    weight = _mxfp4_experts(loaded, loaded["weight"], sizes, alternates=True)
    bias = _unpadded_rows(loaded, loaded[bias_name][..., None], sizes, alternates=True)[..., 0]
    return weight.with_bias(repacking.interleaved(bias, -1) if loaded.gated else bias.contiguous())


def _nvfp4(loaded: Loaded, pairs: Tensor, global_scales: Tensor) -> Weight:
    codes, scales = Codes(pairs, K_AXIS), loaded["weight_scale"]
    return repacking.nvfp4_weight(codes, scales, global_scales, loaded.widths, loaded.gated)


def _mxfp4_experts(loaded: Loaded, pairs: Tensor, sizes: Unpadded, alternates: bool) -> Weight:
    _, k = sizes.n_and_k(loaded.gated)
    parts = pairs[..., : k // 2], loaded["weight_scale"][..., : k // MXFP4.group_size]
    pairs, scales = (_unpadded_rows(loaded, part, sizes, alternates) for part in parts)
    return repacking.mxfp4_weight(Codes(pairs, K_AXIS), scales, loaded.gated)


def _unpadded_rows(loaded: Loaded, values: Tensor, sizes: Unpadded, alternates: bool) -> Tensor:
    """Gate's, and then up's."""
    (n, _), parts = sizes.n_and_k(loaded.gated), len(loaded.widths)
    if alternates:
        by_part = torch.unflatten(values, N_AXIS, (-1, parts)).transpose(N_AXIS - 1, N_AXIS)
    else:
        by_part = torch.unflatten(values, N_AXIS, (parts, -1))
    return by_part[..., :n, :].flatten(N_AXIS - 1, N_AXIS)
