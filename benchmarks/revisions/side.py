"""One revision's process, which tunes, captures and times when it is told to."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.kernels import timing
from benchmarks.revisions.cases import Case

SOURCE_FOLDERS = ("kernels", "client", "server", "migrations")


def serve(checkout: Path, parent: Connection) -> None:
    """Call each method of `Side` that the parent names, until it sends None."""
    sys.path[:0] = [str(checkout / folder) for folder in SOURCE_FOLDERS]
    with ExitStack() as resources, torch.cuda.stream(torch.cuda.Stream()):
        side = Side(resources)
        for method, *arguments in iter(parent.recv, None):
            parent.send(getattr(side, method)(*arguments))


class Side:
    def __init__(self, resources: ExitStack) -> None:
        from benchmarks.revisions.workloads import ways

        self._ways = ways
        self._database = Path(resources.enter_context(TemporaryDirectory()), "results.db")
        self._resources = resources

    def tune(self, cases: Sequence[Case]) -> None:
        """Only one service at a time may have the card, so one without it then serves the table."""
        with _client_of(self._database, gpus=1) as tuning:
            self._meet(tuning, cases)
            tuning.warmup(tune=True)
        self._client = self._resources.enter_context(_client_of(self._database, gpus=0))
        self._meet(self._client, cases)
        self._client.warmup()

    def capture(self, case: Case) -> Any:
        """Returns the output, as an array. Every way's graph must give the same."""
        ways = self._ways(self._client, case)
        output = ways[0].launch(ways[0].copies[0]).float()
        self._contenders = [replace(way, expected=output) for way in ways]  # Keeps tensors alive.
        self._graphs = {str(i): timing.capture(way) for i, way in enumerate(self._contenders)}
        return output.cpu().numpy()

    def time_us(self) -> float:
        return min(timing.race(self._graphs, rounds=3).values())

    def _meet(self, client: Any, cases: Sequence[Case]) -> None:
        """A client tunes and loads the problems that it has met."""
        for case in cases:
            way = self._ways(client, case)[0]
            way.launch(way.copies[0])
        torch.cuda.synchronize()


@contextmanager
def _client_of(database: Path, gpus: int) -> Iterator[Any]:
    from gemmtune import Client
    from gemmtune_server.api.server import Settings, running
    from gemmtune_server.jobs.gpus import local_gpus

    settings = Settings(database, listen="127.0.0.1:0", tune_misses=False)
    with (
        running(settings, local_gpus()[:gpus]) as server,
        Client(server.address, cache_dir=False, report_usage=False) as client,
    ):
        yield client
