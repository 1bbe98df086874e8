"""Checks contenders, and races them as CUDA graphs."""

import gc
import math
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

ROUNDS = 9
LAUNCHES = 12
"""In a graph, unless fewer already take `LONG_ENOUGH_US`."""
LONG_ENOUGH_US = 1500

ELEMENT_TOLERANCE = 2**-6
"""A few roundings to bf16."""
ROW_TOLERANCE = 2**-5
"""Of a row's root mean square. One lost k-block of 64 in 14,336 errs by twice this on average."""


class WrongOutput(Exception):
    pass


@dataclass(frozen=True)
class Contender:
    launch: Callable[[Any], Any]
    """Takes one copy of the weights, and returns the output."""
    copies: Sequence[Any]
    expected: Tensor | None = None
    unpad: Callable[[Tensor], Tensor] = lambda output: output
    spec: str = ""


class Graph(NamedTuple):
    replay: Callable[[], None]
    launches: int


def capture(contender: Contender) -> Graph:
    """Whole rotations of the weights. The output that is checked is the graph's own."""
    launch, copies = contender.launch, contender.copies
    launch(copies[0])  # Whatever is compiled or allocated on first use cannot be in a capture.
    once_us = _elapsed_us(*_between_events(lambda: launch(copies[0])))
    rotations = math.ceil(min(LAUNCHES, LONG_ENOUGH_US / once_us) / len(copies))
    *earlier, last = [*copies] * rotations

    graph = torch.cuda.CUDAGraph()
    gc.disable()  # Freeing a dead graph would spoil the capture.
    with ExitStack() as undo:
        undo.callback(gc.enable)
        graph.capture_begin(capture_error_mode="thread_local")
        undo.callback(graph.capture_end)
        for weights in earlier:
            launch(weights)
        output = launch(last)

    if contender.expected is not None:
        output.fill_(math.nan)
        graph.replay()
        check(contender.unpad(output), contender.expected)
    return Graph(graph.replay, len(earlier) + 1)


def check(output: Tensor, expected: Tensor) -> None:
    if output.shape != expected.shape:
        raise WrongOutput(f"its shape is {list(output.shape)}, not {list(expected.shape)}")
    row_rms = expected.square().mean(dim=1, keepdim=True).sqrt()
    tolerance = ELEMENT_TOLERANCE * expected.abs() + ROW_TOLERANCE * row_rms
    right = (output - expected).abs() <= tolerance
    if not right.all():
        row, column = divmod(int(right.byte().argmin()), right.shape[1])
        raise WrongOutput(
            f"{int((~right).sum())} of {right.numel()} elements are wrong: [{row}, {column}] is "
            f"{float(output[row, column]):.4g}, not {float(expected[row, column]):.4g}"
        )


def race(graphs: Mapping[str, Graph], rounds: int = ROUNDS) -> dict[str, float]:
    """Each one's median µs a launch, from rounds that take them in a new order each."""
    events: dict[str, list[Any]] = {name: [] for name in graphs}
    for _ in range(rounds):
        for name in random.sample(list(graphs), len(graphs)):
            graphs[name].replay()  # Hides the next replay's launch, and sets clocks and L2 for it.
            events[name].append(_between_events(graphs[name].replay))
    return {
        name: statistics.median(_elapsed_us(*pair) for pair in pairs) / graphs[name].launches
        for name, pairs in events.items()
    }


def _between_events(work: Callable[[], object]) -> tuple[Any, Any]:
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    stop.record()
    return start, stop


def _elapsed_us(start: Any, stop: Any) -> float:
    stop.synchronize()
    return 1e3 * float(start.elapsed_time(stop))
