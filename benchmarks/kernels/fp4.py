"""NVFP4 and MXFP4 weights with bf16 tokens, against Humming, vLLM's Marlin and cuBLAS in bf16."""

from collections.abc import Sequence
from functools import partial

from benchmarks.kernels import w4a16
from benchmarks.kernels.harness import Bench, Table, tuned
from benchmarks.kernels.operands import Fp4, Mxfp4, Nvfp4, Routing, normal
from benchmarks.kernels.peers import Humming
from benchmarks.kernels.suite import ALL_M, DECODE, GPT_OSS_20B, LLAMA_8B, PREFILL, Layer, Summary
from benchmarks.kernels.vllm_peers import MarlinMxfp4Experts

MARLIN, FASTER_PEER = "vLLM's Marlin", "the faster peer"
_EXPERT_TOKENS = (1, 16, 256)
_RIVALS_OF_EXPERTS = ("Humming", MARLIN, FASTER_PEER)


def dense_table(kind: type[Fp4]) -> Table:
    return Table(
        name=kind.dtype,
        title=kind.dtype.upper(),
        layers=LLAMA_8B,
        tokens=ALL_M,
        problems=lambda layer, m: [layer.problem(m, kind.dtype)],
        measure=partial(w4a16.measure, kind=kind),
        summaries=[
            Summary("stored", "Humming", (1, 16, 64)),
            Summary("stored", "Humming", (256, *PREFILL)),
            Summary("stored", "cuBLAS bf16", DECODE),
        ],
        comparisons=w4a16.TABLE.comparisons,
    )


def measure_experts(bench: Bench, layer: Layer, tokens: Sequence[int]) -> None:
    weights = Mxfp4(layer)
    humming, marlin = Humming(weights), MarlinMxfp4Experts(weights)
    for m in tokens:
        x, routing = normal(m * layer.top_k, layer.k), Routing(layer, m)
        expected, copies = weights.product(x, routing), weights.rotation.copies(routing.share_read)
        launch = partial(bench.stored.grouped_linear, x, offsets=routing.offsets)
        problems = [layer.problem(m, "mxfp4")]
        entrants = {
            "stored": partial(tuned, bench.stored, problems, launch, copies, expected),
            "Humming": partial(humming.grouped, x, routing, expected),
            MARLIN: partial(marlin.grouped, x, routing, expected),
        }
        times_us = bench.race(layer, m, entrants).times_us
        if {"Humming", MARLIN} <= times_us.keys():
            times_us[FASTER_PEER] = min(times_us["Humming"], times_us[MARLIN])


TABLES = [
    dense_table(Nvfp4),
    dense_table(Mxfp4),
    Table(
        name="mxfp4-experts",
        title="MXFP4 experts at gpt-oss-20b's sizes, at m tokens",
        layers=GPT_OSS_20B,
        tokens=_EXPERT_TOKENS,
        problems=lambda layer, m: [layer.problem(m, "mxfp4")],
        measure=measure_experts,
        summaries=[Summary("stored", rival, _EXPERT_TOKENS) for rival in _RIVALS_OF_EXPERTS],
        comparisons=[("stored", rival) for rival in _RIVALS_OF_EXPERTS],
    ),
]
