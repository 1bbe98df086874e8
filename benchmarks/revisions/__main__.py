import argparse
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from numpy.linalg import norm

import benchmarks.revisions
from benchmarks.revisions import side
from benchmarks.revisions.cases import SECTIONS, Case

_THIS_CHECKOUT = Path(__file__).parents[2]
_RELEASE = "e71e743"
_ROUNDS, _HOST_ROUNDS = 7, 31
_TOLERANCE = 0.03
"""Of a row's norm. Kernels round differently, and a block passes through four."""

Ask = Callable[..., Any]
"""Takes the name of a method of `Side`, and its arguments."""


@contextmanager
def started(checkout: Path) -> Iterator[Ask]:
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=side.serve, args=(checkout, theirs))
    process.start()
    theirs.close()

    def ask(*request: object) -> Any:
        ours.send(request)
        return ours.recv()

    try:
        yield ask
    finally:
        with suppress(BrokenPipeError):
            ours.send(None)
        process.join()


@contextmanager
def checkout_of(revision: str) -> Iterator[Path]:
    if Path(revision).is_dir():
        yield Path(revision).absolute()
        return
    archive = ["git", "-C", _THIS_CHECKOUT, "archive", revision, *side.SOURCE_FOLDERS]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-xC", folder], input=subprocess.check_output(archive), check=True)
        yield Path(folder)


def times_us(case: Case, sides: Sequence[Ask], on_host: bool = False) -> list[float]:
    before, now = (ask("capture", case) for ask in sides)
    if not (norm(now - before, axis=1) <= _TOLERANCE * norm(before, axis=1)).all():
        sys.exit(f"the two revisions give different outputs for the {case}")
    samples: dict[Ask, list[float]] = {ask: [] for ask in sides}
    for turn in range(_HOST_ROUNDS if on_host else _ROUNDS):
        for ask in sides[:: -1 if turn % 2 else 1]:
            samples[ask].append(ask("host_time_us" if on_host else "time_us"))
    return [statistics.median(each) for each in samples.values()]


def row(name: str, m: int, times: Sequence[Sequence[float]]) -> str:
    speed_ups = [before_us / now_us for before_us, now_us in times]
    mean = statistics.geometric_mean(speed_ups)
    cells = ", ".join(f"{before_us:.1f} / {now_us:.1f}" for before_us, now_us in times)
    return f"| {name} | {m} | {mean:.3f} | {min(speed_ups):.3f} | {cells} |"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.revisions", description=benchmarks.revisions.__doc__
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; all by default")
    add("--against", default=_RELEASE, help=f"a revision or a checkout (default: {_RELEASE})")
    add("--m", nargs="+", type=int, help="numbers of tokens, in place of each section's own")
    add("--family", action="append", default=[], help="race only this family; may be repeated")
    add("--host", action="store_true", help="time how long the host takes to queue a call")
    options = parser.parse_args()
    if not set(options.sections) <= set(SECTIONS):
        parser.error(f"choose among {', '.join(SECTIONS)}")
    if min(options.m or [1]) < 1:
        parser.error("--m must be positive")
    return options


def main() -> None:
    options = parse_options()
    rows = {
        (name, m): SECTIONS[name].cases(m)
        for name in options.sections or SECTIONS
        for m in options.m or SECTIONS[name].tokens
    }
    with (
        checkout_of(options.against) as other,
        started(other) as before,
        started(_THIS_CHECKOUT) as now,
    ):
        for name, ask in ((options.against, before), ("this checkout", now)):
            print(f"Tuning with {name}.", file=sys.stderr, flush=True)
            ask("tune", [case for cases in rows.values() for case in cases], options.family)
        print(f"| section | m | speed-up | worst | µs, {options.against} / now |")
        print("|---|---:|---:|---:|---|")
        for (name, m), cases in rows.items():
            times = [times_us(case, (before, now), options.host) for case in cases]
            print(row(name, m, times), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (EOFError, BrokenPipeError, ConnectionResetError):
        sys.exit("a revision's process failed, for the reason above")
    except subprocess.CalledProcessError:
        sys.exit("--against must name a revision of this repository, or a folder")
