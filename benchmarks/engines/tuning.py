"""Run `gemmtune tune` on just what the engines will launch, apart from the user's own results."""

import json
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.engines.cases import BATCHES, PREFILL_TOKENS
from gemmtune_kernels.problem.problem import Problem
from gemmtune_server.workloads import Integration, Options, read_workloads

_STOP_S = 30


def timed_problems(models: Sequence[Path], integration: Integration) -> list[Problem]:
    """At the timed batch sizes, and with the keys that the plug-in launches."""
    problems = []
    for tokens in (*BATCHES, PREFILL_TOKENS):
        options = Options(m=(tokens,), integration=integration)
        layers = read_workloads(map(str, models), options).layers
        is_prefill = tokens == PREFILL_TOKENS  # The head sees only a prompt's last token.
        problems += [each for each in layers if not (is_prefill and "lm_head" in layers[each])]
    return problems


def private_results(environment: Mapping[str, str], folder: Path) -> dict[str, str]:
    """An environment in which "this machine's own results" are those in the folder."""
    elsewhere = ("GEMMTUNE_SERVER", "GEMMTUNE_SNAPSHOT", "GEMMTUNE_DB")
    kept = {name: value for name, value in environment.items() if name not in elsewhere}
    return kept | {"XDG_DATA_HOME": str(folder), "GEMMTUNE_CACHE_DIR": str(folder / "gemmtune")}


def tune(
    problems: Sequence[Problem], environment: Mapping[str, str], out: Path, *, limit_s: float
) -> None:
    """What is tuned within the limit is kept, and the rest is left to estimates."""
    shapes = out / "problems.json"
    shapes.write_text(json.dumps([str(problem) for problem in problems], indent=0))
    command = [sys.executable, "-m", "gemmtune_server.cli", "tune", str(shapes)]
    with (out / "tune.log").open("wb") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
    try:
        process.wait(limit_s)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(_STOP_S)
        except subprocess.TimeoutExpired:
            print(f"gemmtune tune did not stop within {_STOP_S} s.", file=sys.stderr)
    finally:
        process.kill()
        process.wait()
