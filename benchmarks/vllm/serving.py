"""An engine that runs `vllm serve`, and times its answers by the wall's clock."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from itertools import chain
from pathlib import Path
from typing import Any

from benchmarks.engines.engine import Benchmark
from benchmarks.engines.figures import Facts, Round, Sample
from benchmarks.engines.traffic import (
    SERVED_COLUMNS,
    SERVED_NEW_TOKENS,
    SERVED_PROMPT_TOKENS,
    prompts,
)

_HOST = "127.0.0.1"
_ATTEMPTS = 3
_SAMPLING = {"max_tokens": SERVED_NEW_TOKENS, "temperature": 0, "ignore_eos": True}


def main() -> None:
    benchmark = Benchmark()
    arguments = dict(benchmark.arguments)
    model = arguments.pop("model")
    with socket.create_server((_HOST, 0)) as unused:
        port = unused.getsockname()[1]
    options = command_line(arguments | {"host": _HOST, "port": port})
    server = subprocess.Popen(
        [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *options]
    )
    try:
        _await_health(server, port)
        benchmark.announce_loaded()
        for requests in SERVED_COLUMNS:  # vLLM compiles for the batches and lengths that it meets.
            _tokens_per_s(port, requests)
        benchmark.take_turns(Facts(), lambda: _measure(port))
    finally:
        server.terminate()


def command_line(arguments: dict[str, Any]) -> Iterator[str]:
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield from (f"--{flag}", value if isinstance(value, str) else json.dumps(value))


def _await_health(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        with suppress(OSError):
            _call(port, "GET", "/health")
            return
        time.sleep(0.2)
    sys.exit(f"vllm serve exited with {server.returncode}")


def _measure(port: int) -> Round:
    """Batches form by chance, so even a warm server may meet one that it must compile for."""
    samples = {}
    for requests, column in SERVED_COLUMNS.items():
        for _ in range(_ATTEMPTS):
            compiled = _compiled_files()
            samples[column] = [Sample(_tokens_per_s(port, requests))]
            if _compiled_files() <= compiled:
                break
    return samples


def _compiled_files() -> set[str]:
    """DeepGEMM's and Inductor's lie in vLLM's cache. Other engines are paused, and add none."""
    triton = os.environ.get("TRITON_CACHE_DIR", Path.home() / ".triton")
    folders = chain(os.walk(os.environ["VLLM_CACHE_ROOT"]), os.walk(triton))
    return {f"{folder}/{name}" for folder, _, names in folders for name in names}


def _tokens_per_s(port: int, requests: int) -> float:
    """Of output, from the first request to the last answer."""

    def complete(prompt: list[int]) -> int:
        request = json.dumps({"prompt": prompt, **_SAMPLING})
        answer = json.loads(_call(port, "POST", "/v1/completions", request))
        return int(answer["usage"]["completion_tokens"])

    batch = prompts(requests, SERVED_PROMPT_TOKENS)
    with ThreadPoolExecutor(requests) as clients:
        began = time.perf_counter()
        return sum(clients.map(complete, batch)) / (time.perf_counter() - began)


def _call(port: int, method: str, path: str, body: str | None = None) -> bytes:
    with closing(HTTPConnection(_HOST, port)) as connection:
        connection.request(method, path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        content = response.read()
    if response.status != 200:
        raise ConnectionError(f"{path} answered {response.status}: {content[:300]!r}")
    return content


if __name__ == "__main__":
    main()
