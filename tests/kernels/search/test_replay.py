import subprocess
import sys
from dataclasses import replace

import pytest

from gemmtune_kernels.backends.cublaslt.backend import DEFAULT_SPEC
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.problem.tuning import Effort, Outcome, TuneRequest
from gemmtune_kernels.search.record import Recorder, listed_problems
from gemmtune_kernels.search.replay import ReplayGpu, packaged_recordings
from gemmtune_kernels.search.search import tune
from gemmtune_kernels.values.device import CATALOGUE
from gemmtune_kernels.values.errors import InvalidProblem, NotRecorded, UnknownDevice
from tests.kernels.search.scripted import ScriptedGpu

PROBLEM = Problem(16, 4096, 4096)


def test_a_replay_repeats_what_was_recorded_and_drops_the_rest(tmp_path):
    card = ScriptedGpu(PROBLEM)
    wrong, fastest = card.ranked[:2]
    card.outcomes[wrong, None] = Outcome.WRONG
    card.times_us |= {wrong: 1.0, fastest: 2.5}
    path = tmp_path / "card.json.gz"
    card.slowdown_per_race = 0.5
    recorder = Recorder(card)
    recorder.tune(PROBLEM)
    recorder.recording.save(path)

    replay = ReplayGpu(str(path))
    result = tune(replay, TuneRequest(problem=PROBLEM))
    assert (result.spec, result.timing.median_us, result.error) == (fastest, 2.5, None)
    assert result.baseline.median_us == pytest.approx(card.times_us[DEFAULT_SPEC], rel=1e-3)
    assert {c.reason for c in result.candidates if c.spec == wrong} == {"not recorded"}
    assert replay.environment == card.environment
    assert replay.device_class.name == f"replay-{card.device_class}"


def test_a_recording_is_added_to_only_on_its_own_card():
    first = Recorder(ScriptedGpu(PROBLEM), Effort.QUICK)
    first.tune(PROBLEM)
    second = Recorder(ScriptedGpu(PROBLEM))
    second.add_to(first.recording)
    assert second.recording.races == first.recording.races
    second.tune(PROBLEM)
    assert len(second.recording.races[PROBLEM]) > len(first.recording.races[PROBLEM])
    with pytest.raises(UnknownDevice, match="another card, An A100"):
        second.add_to(replace(first.recording, card="An A100", device_class=CATALOGUE["a100"]))


def test_the_problems_to_record_are_those_that_shapes_lists(tmp_path):
    command = ["-m", "gemmtune_server.cli", "shapes", "16x64x128", "--dtype", "w4a16", "--json"]
    path = tmp_path / "problems.json"
    path.write_bytes(subprocess.check_output([sys.executable, *command]))
    assert listed_problems(path) == [Problem(16, 64, 128, "w4a16")]
    path.write_text('["16x64x128"]')
    with pytest.raises(InvalidProblem, match="is not what `gemmtune shapes --json` prints"):
        listed_problems(path)


def test_an_unrecorded_problem_fails_and_names_what_is_recorded():
    with pytest.raises(NotRecorded, match=r"3x5x7 .* is not recorded.*\(4096, 14336\).* m = 1, 16"):
        tune(ReplayGpu(packaged_recordings()[0]), TuneRequest(problem=Problem(3, 5, 7)))


def test_an_unknown_or_broken_recording_is_refused(tmp_path):
    with pytest.raises(UnknownDevice, match=f"use {packaged_recordings()[0]}"):
        ReplayGpu("v100")
    path = tmp_path / "broken.json.gz"
    path.write_text("not gzip")
    with pytest.raises(UnknownDevice, match="cannot read the recording"):
        ReplayGpu(str(path))


@pytest.mark.parametrize("name", packaged_recordings())
def test_the_packaged_recording_still_matches_the_kernels(name):
    """If this fails, record again."""
    gpu = ReplayGpu(name)
    for problem, race in gpu.recording.races.items():
        result = tune(gpu, TuneRequest(problem=problem))
        families = {result.spec.family, *(c.spec.family for c in result.runners_up)}
        assert families - {"cublaslt"}, problem
        if DEFAULT_SPEC in race:
            assert "cublaslt" in families, problem


def test_a_problem_that_another_recording_has_points_to_it():
    with pytest.raises(NotRecorded, match="`--replay h200` has it"):
        tune(ReplayGpu("h100"), TuneRequest(problem=Problem(24, 4096, 4096, "w4a16")))


def test_a_replay_says_nothing_of_a_rested_gpu():
    gpu = ReplayGpu("h100")
    heavy = [problem for problem in gpu.recording.races if problem.m == 4096]
    results = [tune(gpu, TuneRequest(problem=problem)) for problem in heavy]
    assert {other.reason for result in results for other in result.runners_up} == {""}


def test_replaying_needs_neither_cupy_nor_numpy():
    code = (
        "import sys, gemmtune_kernels.search.replay, gemmtune_kernels.search.search\n"
        "import gemmtune_kernels.timing.measurer\n"
        "assert not {'cupy', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
