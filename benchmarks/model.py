"""A decode step of a `transformers` Llama with 8B's sizes, before and after `swap_linear`.

    python -m benchmarks.model [--db DATABASE] [--effort EFFORT]

The weights are random. Each step is one CUDA graph over a static cache, and the graphs take turns
in a new order each round. W4A16 leaves the output head in bf16, as checkpoints do. Logits are
compared with those of an unpatched model that has the same weights, dequantised for W4A16.
"""

import argparse
import copy
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

import gemmtune
from gemmtune.torch import TunedLinear, swap_linear
from gemmtune_kernels.runtime.devices import gpu_info
from gemmtune_server.api.server import Settings, running
from gemmtune_server.jobs.gpus import local_gpus

SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
BATCHES = (1, 16)
CONTEXT, CACHE_LENGTH = 96, 128
ROUNDS, REPLAYS = 5, 4
MAX_ERROR = 0.1
"""Relative, in norm. Another order of summation moves a deep random model this much at most."""
BASELINE = "unpatched"


class Decoder:
    """The inputs of one decode step, after a prompt."""

    def __init__(self, model: Any, batch: int) -> None:
        self._cache = transformers.StaticCache(config=model.config, max_cache_len=CACHE_LENGTH)
        prompt = torch.randint(model.config.vocab_size, (batch, CONTEXT + 1))
        model(prompt[:, :-1], past_key_values=self._cache, logits_to_keep=1)
        self._inputs = {
            "input_ids": prompt[:, -1:].contiguous(),
            "position_ids": torch.full((batch, 1), CONTEXT),
            # Given whole, since `transformers` would read the GPU in order to make it.
            "attention_mask": (torch.arange(CACHE_LENGTH) <= CONTEXT).repeat(batch, 1, 1, 1),
        }

    def rewind(self) -> None:
        for layer in self._cache.layers:
            layer.cumulative_length.fill_(CONTEXT)

    def step(self, model: Any) -> torch.Tensor:
        logits: torch.Tensor = model(**self._inputs, past_key_values=self._cache).logits
        return logits


def problems() -> Iterator[gemmtune.Problem]:
    hidden, inner = SIZES["hidden_size"], SIZES["intermediate_size"]
    keys = hidden * SIZES["num_key_value_heads"] // SIZES["num_attention_heads"]
    for m in BATCHES:
        yield gemmtune.Problem(m, SIZES["vocab_size"], hidden)
        for n, k in ((hidden, hidden), (keys, hidden), (inner, hidden), (hidden, inner)):
            yield from (gemmtune.Problem(m, n, k, dtype) for dtype in ("bf16", "w4a16"))


def variants(model: Any, client: gemmtune.Client) -> Iterator[tuple[str, Any]]:
    yield BASELINE, model
    for name, quantise in (("bf16", None), ("W4A16", "w4a16")):
        swapped = sharing_tensors(model, client)
        swap_linear(swapped, client, quantise=quantise, skip="lm_head")
        swap_linear(swapped, client)
        yield name, swapped
        with_pdl = sharing_tensors(swapped, client)
        for module in with_pdl.modules():
            if isinstance(module, TunedLinear):
                module.pdl = True
        yield f"{name}, PDL", with_pdl


def sharing_tensors(model: Any, client: gemmtune.Client) -> Any:
    shared = (*model.parameters(), *model.buffers(), client)
    return copy.deepcopy(model, {id(each): each for each in shared})


def dequantised(model: Any, client: gemmtune.Client) -> Any:
    """The unpatched model, with the values that its weights have in W4A16."""
    rounded = sharing_tensors(model, client)
    for module in rounded.model.modules():
        if isinstance(module, torch.nn.Linear):
            values = gemmtune.Int4Weight.quantise(module.weight).dequantise()
            module.weight = torch.nn.Parameter(values.bfloat16())
    return rounded


def race(
    models: dict[str, Any], rounded: Any, decoder: Decoder
) -> Iterator[tuple[str, float, float]]:
    """Each model's step in ms, and how far its logits lie from the unpatched ones."""
    graphs, logits = {}, {}
    for name, model in models.items():
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name]):
            logits[name] = decoder.step(model)

    samples: dict[str, list[float]] = {name: [] for name in graphs}
    order = random.Random(0)
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(ROUNDS):
        for name in order.sample(list(graphs), len(graphs)):
            decoder.rewind()
            graphs[name].replay()  # The host queues the timed ones meanwhile.
            start.record()
            for _ in range(REPLAYS):
                graphs[name].replay()
            stop.record()
            stop.synchronize()
            samples[name].append(start.elapsed_time(stop) / REPLAYS)

    for name, times_ms in samples.items():
        decoder.rewind()
        graphs[name].replay()
        decoder.rewind()
        expected = decoder.step(rounded if "W4A16" in name else models[BASELINE]).float()
        error = (logits[name].float() - expected).norm() / expected.norm()
        yield name, statistics.median(times_ms), float(error)


@torch.no_grad()
def report(client: gemmtune.Client, effort: str) -> None:
    job = client.tune(problems(), effort=effort)
    # Imports and CuPy's compilations fill the wait. Real work on the GPU would disturb the races.
    config, llama = transformers.LlamaConfig(**SIZES), transformers.LlamaForCausalLM
    gemmtune.Int4Weight.quantise(torch.ones(256, 256, dtype=torch.bfloat16, device="cuda"))
    job.wait()
    client.warmup(problems())

    torch.manual_seed(0)
    with torch.device("cuda"):
        model = llama._from_config(config, dtype=torch.bfloat16).eval()
        decoders = {batch: Decoder(model, batch) for batch in BATCHES}
    models, rounded = dict(variants(model, client)), dequantised(model, client)
    for decoder in decoders.values():
        for variant in models.values():
            decoder.step(variant)

    print(f"{gpu_info().name}, transformers {transformers.__version__}, context {CONTEXT}")
    print(f"effort {effort}; answers: {', '.join(client.stats().calls)}\n")
    print("| batch | model | ms | speed-up | logits' error |\n|---:|---|---:|---:|---:|")
    agree = True
    for batch, decoder in decoders.items():
        rows = list(race(models, rounded, decoder))
        for name, time_ms, error in rows:
            print(
                f"| {batch} | {name} | {time_ms:.2f} | {rows[0][1] / time_ms:.3f} | {error:.3f} |",
                flush=True,
            )
            agree &= error < MAX_ERROR
    if not agree:
        raise SystemExit("the logits disagree with the unpatched model's")


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", help="keeps the tuning for the next run")
    parser.add_argument("--effort", default="default")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        database = options.db or Path(folder, "gemmtune.db")
        settings = Settings(database, listen="127.0.0.1:0", tune_misses=False)
        with (
            running(settings, local_gpus()[:1]) as server,
            gemmtune.Client(server.address, cache_dir=False) as client,
        ):
            report(client, options.effort)


if __name__ == "__main__":
    main(sys.argv[1:])
