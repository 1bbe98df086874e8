"""W4A8, int8, 8-bit weights and activation order. Any quantising or reordering is timed too.

Our int8 layer always quantises its tokens, so its like is vLLM's quantiser followed by CUTLASS, on
the same bf16 tokens. "CUTLASS alone" is given int8 tokens, and so does less work than either.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.kernels.baselines import torch_mm
from benchmarks.kernels.harness import Bench, Table, linear
from benchmarks.kernels.operands import E4M3, Bf16, Rotation, normal
from benchmarks.kernels.suite import ALL_M, DECODE, LLAMA_8B, PREFILL, Layer, Summary
from benchmarks.kernels.timing import Contender
from benchmarks.kernels.vllm_peers import cutlass_int8, cutlass_int8_alone
from gemmtune import Fp8Weight, Int4Weight, Int8Weight, QuantisedWeight, W4A8Weight, W8A16Weight

CUBLAS = "cuBLAS bf16"
CUTLASS, CUTLASS_ALONE = "vLLM's quantiser and CUTLASS", "CUTLASS alone"
FP8_WEIGHTS, REORDERED = "weight-only fp8", "w4a16 in activation order"


class Scheme(NamedTuple):
    quantise: Callable[[Tensor], QuantisedWeight]
    fields: dict[str, Any]
    exact_tokens: Callable[[Tensor], Tensor] = lambda x: x
    """Moves tokens to values that their quantiser keeps, so that the output can be checked."""
    peers: Mapping[str, Callable[[Tensor, Sequence[Any], Tensor], Contender]] = {}
    """Each takes the tokens, our copies of the weight, and the expected output."""


def _in_activation_order(matrix: Tensor) -> QuantisedWeight:
    order = torch.randperm(matrix.shape[1], dtype=torch.int32, device=matrix.device)
    return replace(Int4Weight.quantise(matrix), column_order=order)


def _as_codes(largest: int, rounded: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    codes = rounded((x.float() * (largest / 4)).clamp(-largest, largest)).bfloat16()
    codes[:, 0] = largest
    return codes / 64


SCHEMES = {
    "w4a8": Scheme(
        W4A8Weight.quantise, {"dtype": "w4a8"}, partial(_as_codes, 448, lambda x: x.to(E4M3))
    ),
    "int8": Scheme(
        Int8Weight.quantise,
        {"dtype": "int8"},
        partial(_as_codes, 127, torch.round),
        {CUTLASS: cutlass_int8, CUTLASS_ALONE: cutlass_int8_alone},
    ),
    "w8a16": Scheme(W8A16Weight.quantise, {"dtype": "w8a16"}),
    FP8_WEIGHTS: Scheme(
        partial(Fp8Weight.quantise, scaling="channel", activations="unquantised"),
        {"dtype": "fp8", "a_dtype": "bf16", "scaling": "channel"},
    ),
    "w4a16": Scheme(Int4Weight.quantise, {"dtype": "w4a16"}),
    REORDERED: Scheme(_in_activation_order, {"dtype": "w4a16"}),
}


def measure(names: Sequence[str], bench: Bench, layer: Layer, tokens: Sequence[int]) -> None:
    bf16 = Bf16(layer)
    weights = {name: SCHEMES[name].quantise(bf16.values) for name in names}
    copies = {name: Rotation.of(w).copies() for name, w in weights.items()}
    exact = {name: w.dequantise().double() for name, w in weights.items()}
    for m in tokens:
        x = normal(m, layer.k)
        entrants = {CUBLAS: partial(torch_mm, x, bf16, bf16.product(x))}
        for name in names:
            scheme = SCHEMES[name]
            own, problem = scheme.exact_tokens(x), layer.problem(m, **scheme.fields)
            operands = (own, copies[name], (own.double() @ exact[name].T).float())
            entrants[name] = partial(linear, bench.stored, problem, *operands)
            entrants |= {peer: partial(make, *operands) for peer, make in scheme.peers.items()}
        bench.race(layer, m, entrants)


def _table(name: str, title: str, schemes: Sequence[str], *summaries: Summary) -> Table:
    pairs = [(scheme, CUBLAS) for scheme in schemes] + [each[:2] for each in summaries]
    return Table(
        name=name,
        title=f"{title}, from bf16 tokens",
        layers=LLAMA_8B,
        tokens=ALL_M,
        problems=lambda layer, m: [layer.problem(m, **SCHEMES[each].fields) for each in schemes],
        measure=partial(measure, schemes),
        summaries=summaries,
        comparisons=list(dict.fromkeys(pairs)),
    )


TABLES = [
    _table(
        "w4a8", "W4A8", ["w4a8"], *(Summary("w4a8", CUBLAS, m) for m in ((64,), (256,), PREFILL))
    ),
    _table(
        "int8",
        "int8",
        ["int8"],
        *(
            Summary("int8", rival, m)
            for rival in (CUTLASS, CUTLASS_ALONE)
            for m in ((*DECODE, 64), (256, *PREFILL))
        ),
    ),
    _table("w8a16", "W8A16", ["w8a16"], Summary("w8a16", CUBLAS, DECODE)),
    _table("fp8-weights", "FP8 weights", [FP8_WEIGHTS], Summary(FP8_WEIGHTS, CUBLAS, DECODE)),
    _table(
        "activation-order",
        "W4A16 in activation order",
        ["w4a16", REORDERED],
        Summary(REORDERED, "w4a16", DECODE),
    ),
]
