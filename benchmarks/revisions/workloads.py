"""A case made real, with whichever gemmtune this process has imported."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from benchmarks.kernels.timing import Contender
from benchmarks.revisions.cases import EXPERTS, TOP_K, Case
from gemmtune import Client, Fp8Weight, Int4Weight, interleave_gate_up

_ROTATION_BYTES = 200e6
_FORMATS: dict[str, tuple[Callable[[Tensor], Any], int]] = {
    "bf16": (lambda matrix: matrix, 16),
    "fp8": (partial(Fp8Weight.quantise, scaling="block"), 8),
    "w4a16": (Int4Weight.quantise, 4),
}


def ways(client: Client, case: Case) -> list[Contender]:
    """Each way of running the case. They give the same output, and the fastest counts."""
    make = {"layer": _layer, "block": _block, "experts": _experts}[case.workload]
    return make(client, case, _normal(case.m, case.shapes[0][1]))


def _layer(client: Client, case: Case, x: Tensor) -> list[Contender]:
    [(n, k)] = case.shapes
    copies = _copies(_weight(case.dtype, n, k), case.dtype, n * k)
    return [Contender(partial(client.linear, x), copies)]


def _block(client: Client, case: Case, x: Tensor) -> list[Contender]:
    """Two norms, and one small kernel in attention's place."""

    def launch(weights: Sequence[Any], pdl: bool) -> Tensor:
        qkv, out, gate_up, down = weights
        linear, hidden = partial(client.linear, pdl=pdl), x.shape[1]
        attended = linear(rms_norm(x, [hidden]), qkv)[:, :hidden] * 0.5
        normed = rms_norm(linear(attended, out), [hidden])
        return linear(linear(normed, gate_up, epilogue="gated_silu"), down)

    makers = (_weight, _weight, _gated_weight, _weight)
    weights = [make(case.dtype, *shape) for make, shape in zip(makers, case.shapes, strict=True)]
    copies = _copies(weights, case.dtype, sum(map(math.prod, case.shapes)))
    return [Contender(partial(launch, pdl=pdl), copies) for pdl in (False, True)]


def _experts(client: Client, case: Case, x: Tensor) -> list[Contender]:
    [(n, k)] = case.shapes
    topk_weights, topk_ids = _normal(case.m, EXPERTS).float().softmax(1).topk(TOP_K)

    def launch(weights: Sequence[Any], pdl: bool) -> Tensor:
        return client.expert_feed_forward(x, *weights, topk_ids, topk_weights, pdl=pdl)

    weights = _gated_weight(case.dtype, EXPERTS, n, k), _weight(case.dtype, EXPERTS, k, n // 2)
    copies = _copies(weights, case.dtype, len(topk_ids.unique()) * k * (n + n // 2))
    return [Contender(partial(launch, pdl=pdl), copies) for pdl in (False, True)]


@cache
def _weight(dtype: str, *shape: int) -> Any:
    quantise, _ = _FORMATS[dtype]
    return quantise(_normal(*shape) / math.sqrt(shape[-1]))


@cache
def _gated_weight(dtype: str, *shape: int) -> Any:
    quantise, _ = _FORMATS[dtype]
    halves = (_normal(*shape) / math.sqrt(shape[-1])).chunk(2, dim=-2)
    return interleave_gate_up(*(quantise(half.contiguous()) for half in halves))


def _copies(weights: Any, dtype: str, elements_read: int) -> list[Any]:
    """Enough that a launch never finds its weights in L2."""
    _, bits = _FORMATS[dtype]
    count = max(2, math.ceil(_ROTATION_BYTES / (elements_read * bits / 8)))
    return [weights, *(deepcopy(weights) for _ in range(count - 1))]


def _normal(*shape: int) -> Tensor:
    generator = torch.Generator("cuda").manual_seed(hash(shape))
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda", generator=generator)
