"""The whole loop, against a worker that replays a recording."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import gemmtune
from gemmtune import Problem, Source
from gemmtune.v1 import tuner_pb2 as pb
from gemmtune_kernels.measure.replay import packaged_recordings
from gemmtune_server.api.server import Settings, running
from gemmtune_server.jobs.gpus import replay_gpu

MANUAL = Path(__file__).parents[2] / "docs" / "inference.md"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    settings = Settings(tmp_path_factory.mktemp("service") / "gemmtune.db", listen="127.0.0.1:0")
    with running(settings, [replay_gpu(packaged_recordings()[0])]) as server:
        yield server.address


@pytest.fixture
def client(address):
    with gemmtune.Client(address, device="", cache_dir=False, timeout_s=60) as client:
        yield client


def test_the_manuals_example_and_simultaneous_misses_make_one_task(
    address, client, tmp_path, monkeypatch
):
    monkeypatch.setenv("GEMMTUNE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    section = MANUAL.read_text().partition("## The whole loop")[2]
    example = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    for m in (0, 9, 13):  # The example's bucket, or nothing.
        client.lookup(Problem(m, 4096, 4096))

    program = example.replace("localhost:50051", address)
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=90)
    assert [line.split()[0] for line in output.splitlines()] == ["estimated", "measured"]

    client.close()
    with gemmtune.Client(address, timeout_s=60) as asker:
        request = pb.ListJobsRequest(labels={"origin": "demand"})
        assert [job.progress.total for job in asker.service.call("ListJobs", request).jobs] == [1]


def test_after_waiting_the_table_has_the_winner_and_a_failure_is_logged(client, caplog):
    recorded, unrecorded = Problem(1, 6144, 4096), Problem(1, 24, 40)
    client.sync()
    status = client.tune([recorded, unrecorded]).wait(timeout_s=300)
    assert (status.progress.tuned, status.progress.failed) == (1, 1)
    assert client.lookup(recorded).source is client.best(recorded).source is Source.MEASURED
    assert "not recorded" in caplog.text
