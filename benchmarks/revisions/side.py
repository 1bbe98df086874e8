"""One revision's process, which tunes, captures and times when it is told to."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.kernels import timing
from benchmarks.revisions.cases import Case

SOURCE_FOLDERS = ("kernels", "client", "server", "migrations")


def serve(checkout: Path, parent: Connection) -> None:
    """Call each method of `Side` that the parent names, until it sends None."""
    sys.path[:0] = [str(checkout / folder) for folder in SOURCE_FOLDERS]
    with _tuning_client() as client, torch.cuda.stream(torch.cuda.Stream()):
        side = Side(client)
        for method, *arguments in iter(parent.recv, None):
            parent.send(getattr(side, method)(*arguments))


class Side:
    def __init__(self, client: Any) -> None:
        from benchmarks.revisions.workloads import ways

        self._client, self._ways = client, ways

    def tune(self, cases: Sequence[Case]) -> None:
        for case in cases:
            way = self._ways(self._client, case)[0]
            way.launch(way.copies[0])  # So that the client has met its problems.
        torch.cuda.synchronize()
        self._client.warmup(tune=True)

    def capture(self, case: Case) -> Any:
        """Returns the output, as an array. Every way's graph must give the same."""
        ways = self._ways(self._client, case)
        output = ways[0].launch(ways[0].copies[0]).float()
        self._contenders = [replace(way, expected=output) for way in ways]  # Keeps tensors alive.
        self._graphs = {str(i): timing.capture(way) for i, way in enumerate(self._contenders)}
        return output.cpu().numpy()

    def time_us(self) -> float:
        return min(timing.race(self._graphs, rounds=3).values())


@contextmanager
def _tuning_client() -> Iterator[Any]:
    from gemmtune import Client
    from gemmtune_server.api.server import Settings, running
    from gemmtune_server.jobs.gpus import local_gpus

    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(Path(folder, "results.db"), listen="127.0.0.1:0", tune_misses=False)
        with (
            running(settings, local_gpus()[:1]) as server,
            Client(server.address, cache_dir=False, report_usage=False) as client,
        ):
            yield client
