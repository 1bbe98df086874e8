"""Time a server with and without gemmtune, in the same run and on the same random weights."""

import argparse
import json
import math
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from benchmarks.engines import report, traffic, tuning
from benchmarks.engines.cases import OURS, Case
from benchmarks.engines.engine import Engine
from benchmarks.engines.schedule import Comparison, Limits, compare
from benchmarks.engines.server import Server, Start
from gemmtune.protocol.snapshot import Snapshot
from gemmtune.protocol.wire import decode_problem
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.runtime.atomic_file import write_atomically
from gemmtune_kernels.runtime.devices import free_bytes, gpu_info
from gemmtune_kernels.values.errors import NoGpu
from gemmtune_server.workloads import Integration

_TURN_LIMIT_S = 60
_SIDE_BY_SIDE = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
"""Left alone, each engine would start a thread and a compiler for every core."""


def parse_options(server: Server, arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks.{server.package}", description=__doc__
    )
    names, add = list(server.cases(1, 1)), parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"in the order to start: {', '.join(names)}")
    parser.set_defaults(serve=False)
    if server.can_serve:
        add("--serve", action="store_true", help="time the server by the wall's clock, not steps")
    add("--layers", type=_count, default=32, help="of Llama-3.1-8B's 32")
    add("--expert-layers", type=_count, default=24, help="of Qwen3-30B-A3B's 48 (default: 24)")
    add("--rounds", type=_count, default=3, help="turns for each engine (default: 3)")
    add("--tune", type=_count, metavar="SECONDS", help="tune first, for at most this long")
    add("--start-limit", type=_count, default=600, metavar="SECONDS", help="for each engine")
    add("--time-limit", type=_count, metavar="SECONDS", help="then, only ready engines are timed")
    add("--out", type=Path, metavar="DIR", help="for figures and logs (default: a new folder)")
    add("--cache", type=Path, metavar="DIR", help="keep compile caches, for a warm second run")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.cases if name not in names]:
        parser.error(f"no case is called {unknown[0]!r}: choose among {', '.join(names)}")
    options.cases = list(dict.fromkeys(options.cases or names))
    return options


def main(server: Server, arguments: Sequence[str] | None = None) -> None:
    options = parse_options(server, arguments)
    _require_plug_in(server)
    # SIGTERM must end the engines too, and `tune` must not inherit a SIGINT that is ignored.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.default_int_handler)
    out = options.out or Path(tempfile.mkdtemp(prefix=f"gemmtune-{server.package}-"))
    out.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            cache = options.cache or Path(scratch)
            comparisons = _run(server, options, out.absolute(), cache.absolute())
    except NoGpu as error:
        sys.exit(str(error))
    if any(line for each in comparisons for line in report.failures(each)):
        sys.exit(1)


def _run(server: Server, options: argparse.Namespace, out: Path, cache: Path) -> list[Comparison]:
    deadline = time.monotonic() + (options.time_limit or math.inf)
    gpu = gpu_info()
    known = server.cases(options.layers, options.expert_layers)
    cases = [known[name] for name in options.cases]
    models = {case.name: _write_model(case, cache) for case in cases}
    mode = "serving" if options.serve else "steps"
    cache_tokens = traffic.SERVED_CACHE_TOKENS if options.serve else traffic.STEP_CACHE_TOKENS
    heading = f"{gpu.name}, {server.name} {metadata.version(server.package)}."
    print(f"{heading} Figures and logs are in {out}.", flush=True)

    environment = {name: value for name, value in os.environ.items() if name != "GEMMTUNE_ENABLE"}
    if options.tune:
        environment = tuning.private_results(environment, cache)
        problems = tuning.timed_problems(list(models.values()), Integration(server.package))
        heading += " " + _tune(problems, environment, options, out)

    def start(case: Case, side: str) -> Engine:
        name = f"{case.name}.{side}"
        engine = Start(case, side, models[case.name], cache_tokens, cache / name, options.serve)
        own = {**server.environment(engine), **({"GEMMTUNE_ENABLE": "1"} if side == OURS else {})}
        module, arguments = f"benchmarks.{server.package}.{mode}", server.arguments(engine)
        log = out / f"{mode}.{name}.log"
        return Engine(module, arguments, _SIDE_BY_SIDE | environment | own, log)

    def table(comparisons: Sequence[Comparison]) -> str:
        usable_bytes = server.usable_bytes(gpu.total_bytes)
        return report.markdown(comparisons, serving=options.serve, usable_bytes=usable_bytes)

    cores = len(os.sched_getaffinity(0))
    limits = Limits(
        free_bytes(), cores, options.rounds, options.start_limit, _TURN_LIMIT_S, deadline
    )
    done: list[Comparison] = []
    with closing(compare(cases, start, lambda c: c.engine_bytes(cache_tokens), limits)) as results:
        for comparison in results:
            print(f"\n{table([comparison])}", file=sys.stderr, flush=True)
            done = sorted([*done, comparison], key=lambda each: list(known).index(each.case.name))
            text = f"{heading}\n\n{table(done)}\n\n{report.legend(serving=options.serve)}\n"
            write_atomically(out / f"{mode}.md", text.encode())
            write_atomically(out / f"{mode}.json", json.dumps([*map(asdict, done)]).encode())
    print(f"\n{text}", end="", flush=True)
    return done


def _tune(
    problems: list[Problem], environment: dict[str, str], options: argparse.Namespace, out: Path
) -> str:
    tuning.tune(problems, environment, out, limit_s=options.tune)
    snapshot, tuned = Path(environment["GEMMTUNE_CACHE_DIR"], "results.json"), set()
    if snapshot.exists():
        results = Snapshot.read(shutil.copyfile(snapshot, out / snapshot.name)).entries.results
        tuned = {decode_problem(result.problem) for result in results} & set(problems)
    outcome = f"Problems tuned: {len(tuned)} of {len(problems)}."
    print(outcome, file=sys.stderr, flush=True)
    return outcome


def _write_model(case: Case, cache: Path) -> Path:
    folder = cache / f"{case.name}.model"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(case.config()))
    return folder


def _require_plug_in(server: Server) -> None:
    """Without its entry point, gemmtune's side would be stock once more."""
    plug_in = metadata.entry_points(group=server.entry_points, name="gemmtune")
    if not (plug_in and any(metadata.distributions(name=server.package))):
        sys.exit(f"this needs {server.name} and its plug-in: pip install '.[{server.package}]'")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)
