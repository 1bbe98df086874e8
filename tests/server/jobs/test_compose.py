"""The compose file's own commands and health checks, run as plain processes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest
import yaml

from tests.server.samples import eventually

SECRETS = {"POSTGRES_PASSWORD": "p", "GEMMTUNE_READ_TOKEN": "r", "GEMMTUNE_WRITE_TOKEN": "w"}
PROGRAMS = {"gemmtune": [sys.executable, "-m", "gemmtune_server.cli"], "python": [sys.executable]}


@pytest.fixture
def services(request, postgres_url):
    """With the secrets filled in, and the test's own database and loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    text = (request.config.rootpath / "docker-compose.yml").read_text()
    text = re.sub(r"\$\{(\w+):\?.*?}", lambda required: SECRETS[required[1]], text)
    text = re.sub(r"(0\.0\.0\.0|127\.0\.0\.1):50051", address, text)
    text = text.replace("0.0.0.0:8051", "127.0.0.1:0")
    return yaml.safe_load(re.sub(r"postgresql://\S+", postgres_url, text))["services"]


def start(service, program, *arguments, **options):
    environment = os.environ | service["environment"]
    return subprocess.Popen([*PROGRAMS[program], *arguments], env=environment, **options)


def is_healthy(service):
    return start(service, *service["healthcheck"]["test"][1:]).wait() == 0


def test_the_replay_profile_tunes_and_survives_the_death_of_the_api(services, request):
    api, worker = services["api"], services["replay-worker"]

    def up(service):
        process = start(service, "gemmtune", *service["command"])
        request.addfinalizer(lambda: (process.kill(), process.wait()))
        eventually(lambda: is_healthy(service))
        return process

    def ask(*arguments):
        process = start(api, "gemmtune", *arguments, "--json", stdout=subprocess.PIPE)
        output, _ = process.communicate(timeout=120)
        assert process.returncode == 0
        return json.loads(output)

    doomed = up(api)
    ask("tune", "16x4096x4096", "--device=replay-h100", "--no-wait", "--token=w")
    doomed.kill()
    assert not is_healthy(worker)

    processes = [up(worker), up(api)]
    ask("jobs", "watch", "1")
    assert ask("best", "16x4096x4096")["source"] == "measured"
    for process in processes:
        process.send_signal(signal.SIGTERM)
    assert [process.wait(120) for process in processes] == [0, 0]
