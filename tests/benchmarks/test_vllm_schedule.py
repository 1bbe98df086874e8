"""Engines start side by side, are timed alone, and fail one at a time."""

import math
import os
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.engines.engine import Engine
from benchmarks.engines.schedule import Limits, compare
from benchmarks.vllm.server import all_cases

CASES = all_cases(2, 2)
LIMITS = Limits(memory_bytes=99, engines=99, rounds=2, start_s=60, turn_s=60, deadline=math.inf)


@pytest.fixture
def run(tmp_path):
    def run(names, behaviours=None, **limits):
        def start(case, side):
            name = f"{case.name}.{side}"
            behaviour = (behaviours or {}).get(name)
            arguments = {"name": name, "behaviour": behaviour, "folder": str(tmp_path)}
            return Engine("tests.benchmarks.fake_engine", arguments, os.environ, tmp_path / name)

        cases = [CASES[name] for name in names.split()]
        return compare(cases, start, lambda _: 1, replace(LIMITS, **limits))

    yield run
    assert not [path for path in tmp_path.glob("*.pid") if Path("/proc", path.stem).exists()]


def events(folder):
    return (folder / "events").read_text().splitlines()


def test_a_case_is_timed_alone_in_rounds_without_waiting_for_a_slower_one(run, tmp_path):
    results = run("bf16 w4a16", {"bf16.stock": "is late"})
    first = next(results)
    (tmp_path / "go").touch()
    assert [each.case.name for each in (first, *results)] == ["w4a16", "bf16"]

    turns = [event for event in events(tmp_path) if not event.startswith("start")]
    sides = ["stock", "marlin", "gemmtune", "gemmtune", "marlin", "stock"]
    assert turns[:6] == [f"turn w4a16.{side}" for side in sides]
    assert [turn.split(".")[0] for turn in turns[6:]] == ["turn bf16"] * 4
    for figures in first.sides.values():
        assert (figures.median("batch 1").value, figures.failure) == (1.5, None)
        assert figures.start_s > 0


@pytest.mark.parametrize("limit", [{"engines": 3}, {"memory_bytes": 1}])
def test_a_case_that_does_not_fit_waits_for_room(run, tmp_path, limit):
    assert len(list(run("bf16 fp8-block", rounds=1, **limit))) == 2
    kinds = [event.split()[0] for event in events(tmp_path)]
    assert kinds == ["start", "start", "turn", "turn"] * 2


def test_a_failure_is_explained_and_spoils_nothing_else(run):
    behaviours = {"w4a16.stock": "dies", "w4a16.marlin": "dies in its second turn"}
    (result,) = run("w4a16", behaviours)
    stock, marlin, ours = result.sides.values()
    assert stock.failure.endswith("w4a16.stock says: MemoryError: out of memory")
    assert marlin.failure.endswith("an illegal address")
    assert (len(marlin.samples["batch 1"]), len(ours.samples["batch 1"])) == (1, 2)
    assert ours.failure is None


def test_engines_that_hang_are_ended(run):
    (result,) = run("bf16", dict.fromkeys(("bf16.stock", "bf16.gemmtune"), "hangs"), start_s=0.3)
    assert all("not ready in 0.3 s" in figures.failure for figures in result.sides.values())
    (result,) = run("bf16", {"bf16.stock": "hangs in its second turn"}, turn_s=1)
    assert "turn took more than 1 s" in result.sides["stock"].failure


def test_nothing_starts_after_the_deadline(run, tmp_path):
    (result,) = run("bf16", deadline=0)
    assert "time limit" in result.sides["gemmtune"].failure
    assert not (tmp_path / "events").exists()


def test_leaving_early_ends_every_engine(run):
    results = run("bf16 fp8-block", {"fp8-block.stock": "hangs"}, rounds=1)
    assert next(results).case.name == "bf16"
    results.close()
