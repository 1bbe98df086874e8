"""One revision's process, which tunes, captures and times when it is told to."""

import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.kernels import timing
from benchmarks.revisions.cases import Case

SOURCE_FOLDERS = ("kernels", "client", "server", "migrations")
_BURST = 100
"""Calls whose launches all fit in the driver's queue, so that the GPU holds none up."""


def serve(checkout: Path, parent: Connection) -> None:
    """Call each method of `Side` that the parent names, until it sends None."""
    sys.path[:0] = [str(checkout / folder) for folder in SOURCE_FOLDERS]
    with ExitStack() as resources, torch.cuda.stream(torch.cuda.Stream()):
        side = Side(resources)
        for method, *arguments in iter(parent.recv, None):
            parent.send(getattr(side, method)(*arguments))


class Side:
    """It imports what uses gemmtune only once the checkout is on the path."""

    def __init__(self, resources: ExitStack) -> None:
        self._resources = resources

    def tune(self, cases: Sequence[Case], families: Sequence[str]) -> None:
        from benchmarks.revisions.tuning import tuned_client

        self._client = self._resources.enter_context(tuned_client(cases, families))

    def capture(self, case: Case) -> Any:
        """Returns the output, as an array. Every way's graph must give the same."""
        from benchmarks.revisions import workloads

        ways = workloads.ways(self._client, case)
        output = ways[0].launch(ways[0].copies[0]).float()
        self._contenders = [replace(way, expected=output) for way in ways]  # Keeps tensors alive.
        self._graphs = {str(i): timing.capture(way) for i, way in enumerate(self._contenders)}
        return output.cpu().numpy()

    def time_us(self) -> float:
        return min(timing.race(self._graphs, rounds=3).values())

    @torch.no_grad()
    def host_time_us(self) -> float:
        way = self._contenders[0]
        torch.cuda.synchronize()
        started_s = time.perf_counter()
        for _ in range(_BURST):
            way.launch(way.copies[0])
        elapsed_s = time.perf_counter() - started_s
        torch.cuda.synchronize()
        return elapsed_s / _BURST * 1e6
