"""Start engines side by side, since that takes minutes of a CPU, and time them one at a time."""

import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

from benchmarks.engines.cases import Case
from benchmarks.engines.engine import Engine
from benchmarks.engines.figures import Figures

_POLL_INTERVAL_S = 0.1
_DRAIN_S = 0.5
"""For the kernels that a paused engine had already queued."""


@dataclass(frozen=True)
class Limits:
    memory_bytes: int
    engines: int
    """How many may be alive at once."""
    rounds: int
    start_s: float
    turn_s: float
    deadline: float
    """By `time.monotonic`. No engine starts after it, but those that are ready are still timed."""


@dataclass(frozen=True)
class Comparison:
    case: Case
    sides: dict[str, Figures]


def compare(
    cases: Sequence[Case],
    start: Callable[[Case, str], Engine],
    engine_bytes: Callable[[Case], int],
    limits: Limits,
) -> Generator[Comparison, None, None]:
    """Each case as soon as it is measured. Cases start in their order, as far as they fit."""
    waiting = {case.name: case for case in cases}
    by_name = dict(waiting)
    alive: dict[str, dict[str, Engine]] = {}

    def everyone() -> list[Engine]:
        return [engine for sides in alive.values() for engine in sides.values()]

    def fits(case: Case) -> bool:
        together = [case, *(by_name[name] for name in alive)]
        memory_bytes = sum(len(each.sides) * engine_bytes(each) for each in together)
        engines = sum(len(each.sides) for each in together)
        return memory_bytes <= limits.memory_bytes and engines <= limits.engines

    try:
        while waiting or alive:
            for name, case in list(waiting.items()):
                if time.monotonic() > limits.deadline:
                    del waiting[name]
                    unstarted = "the time limit came before its turn to start"
                    yield Comparison(case, {s: Figures(failure=unstarted) for s in case.sides})
                elif not alive or fits(case):  # An estimate must not rule a case out.
                    del waiting[name]
                    alive[name] = {}
                    for side in case.sides:
                        alive[name][side] = start(case, side)
            for engine in everyone():
                _watch_start(engine, limits)
            settled = (n for n in alive if not any(e.starting for e in alive[n].values()))
            if (due := next(settled, None)) is None:
                time.sleep(_POLL_INTERVAL_S)
                continue
            _take_turns(list(alive[due].values()), everyone(), limits)
            sides = alive.pop(due)
            yield Comparison(by_name[due], {side: sides[side].figures for side in sides})
    finally:
        for engine in everyone():
            engine.close()


def _watch_start(engine: Engine, limits: Limits) -> None:
    engine.check_start()
    if engine.starting and engine.running_s > limits.start_s:
        engine.fail(f"it was not ready in {limits.start_s:g} s")
    elif engine.starting and time.monotonic() > limits.deadline:
        engine.fail("the time limit came while it was starting")


def _take_turns(rivals: list[Engine], everyone: list[Engine], limits: Limits) -> None:
    """All other engines are paused, so that the one being timed has the machine to itself."""
    for engine in everyone:
        engine.pause()
    time.sleep(_DRAIN_S)
    for _ in range(limits.rounds):
        for engine in rivals:
            if engine.ready:
                engine.resume()
                engine.take_turn(limits.turn_s)
                engine.pause()
        rivals = rivals[::-1]  # The GPU warms as it goes.
    for engine in rivals:
        engine.close()
    for engine in everyone:
        engine.resume()
