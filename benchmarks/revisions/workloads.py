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
from benchmarks.revisions.cases import Case
from gemmtune import Client, Fp8Weight, Int4Weight, interleave_gate_up

_ROTATION_BYTES = 200e6
_FORMATS: dict[str, tuple[Callable[[Tensor], Any], int]] = {
    "bf16": (lambda matrix: matrix, 16),
    "fp8": (partial(Fp8Weight.quantise, scaling="block"), 8),
    "w4a16": (Int4Weight.quantise, 4),
}

Launch = Callable[..., Tensor]
"""Takes one copy of the weights, and `pdl`."""


def ways(
    client: Client, case: Case, overlaps: Sequence[bool | None] = (False, True)
) -> list[Contender]:
    """One for each `pdl` in `overlaps`, but a lone layer has only one. All give one output."""
    x = _normal(case.m, case.shapes[0][1])
    if chain := {"block": _block, "experts": _experts}.get(case.workload):
        launch, copies = chain(client, case, x)
        return [Contender(partial(launch, pdl=pdl), copies) for pdl in overlaps]
    [(n, k)], gated = case.shapes, case.workload == "gated layer"
    weight = (_gated_weight if gated else _weight)(case.dtype, n, k)
    launch = partial(client.linear, x, epilogue="gated_silu" if gated else None)
    return [Contender(launch, _copies(weight, case.dtype, n * k))]


def _block(client: Client, case: Case, x: Tensor) -> tuple[Launch, list[Any]]:
    """Two norms, and one small kernel in attention's place."""

    def launch(weights: Sequence[Any], pdl: bool | None) -> Tensor:
        qkv, out, gate_up, down = weights
        linear, hidden = partial(client.linear, pdl=pdl), x.shape[1]
        attended = linear(rms_norm(x, [hidden]), qkv)[:, :hidden] * 0.5
        normed = rms_norm(linear(attended, out), [hidden])
        return linear(linear(normed, gate_up, epilogue="gated_silu"), down)

    makers = (_weight, _weight, _gated_weight, _weight)
    weights = [make(case.dtype, *shape) for make, shape in zip(makers, case.shapes, strict=True)]
    return launch, _copies(weights, case.dtype, sum(map(math.prod, case.shapes)))


def _experts(client: Client, case: Case, x: Tensor) -> tuple[Launch, list[Any]]:
    [(n, k)], experts = case.shapes, case.experts
    topk_weights, topk_ids = _normal(case.m, experts).float().softmax(1).topk(case.top_k)

    def launch(weights: Sequence[Any], pdl: bool | None) -> Tensor:
        return client.expert_feed_forward(x, *weights, topk_ids, topk_weights, pdl=pdl)

    weights = _gated_weight(case.dtype, experts, n, k), _weight(case.dtype, experts, k, n // 2)
    return launch, _copies(weights, case.dtype, len(topk_ids.unique()) * k * (n + n // 2))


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
