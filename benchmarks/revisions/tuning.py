"""A client that has tuned some cases, with whichever gemmtune this process has imported."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.revisions.cases import Case
from benchmarks.revisions.workloads import ways
from gemmtune import Client
from gemmtune_server.api.server import Settings, running
from gemmtune_server.jobs.gpus import local_gpus


@contextmanager
def tuned_client(cases: Sequence[Case], families: Sequence[str] = ()) -> Iterator[Client]:
    """Only one service at a time may have the card, so one without it then serves the table."""
    with TemporaryDirectory() as folder:
        database = Path(folder, "results.db")
        with _client_of(database, families, gpus=1) as client:
            _meet(client, cases)
            client.warmup(tune=True)
        with _client_of(database, families, gpus=0) as client:
            _meet(client, cases)
            client.warmup()
            yield client


@contextmanager
def _client_of(database: Path, families: Sequence[str], gpus: int) -> Iterator[Client]:
    settings = Settings(database, listen="127.0.0.1:0", tune_misses=False)
    with (
        running(settings, local_gpus()[:gpus]) as server,
        Client(server.address, families=families, cache_dir=False, report_usage=False) as client,
    ):
        yield client


def _meet(client: Client, cases: Sequence[Case]) -> None:
    """A client tunes and loads the problems that it has met."""
    for case in cases:
        way = ways(client, case)[0]
        way.launch(way.copies[0])
    torch.cuda.synchronize()
