import numpy
import pytest

pytest.importorskip("torch")

from benchmarks.revisions.__main__ import checkout_of, row, times_us
from benchmarks.revisions.cases import SECTIONS

CASE = SECTIONS["w4a16"].cases(100)[0]


def side(output, time_us, turns):
    def ask(method, *arguments):
        if method == "capture":
            return numpy.full((2, 8), output)
        turns.append(time_us)
        return time_us

    return ask


def test_the_sides_take_turns_at_going_first():
    turns = []
    assert times_us(CASE, [side(1.0, 12, turns), side(1.01, 10, turns)]) == [12, 10]
    assert turns[:6] == [12, 10, 10, 12, 12, 10]


@pytest.mark.parametrize("output", [1.1, numpy.nan])
def test_sides_that_disagree_are_not_timed(output):
    turns = []
    with pytest.raises(SystemExit, match="different outputs for the layer of 6144×4096 in w4a16"):
        times_us(CASE, [side(1.0, 12, turns), side(output, 10, turns)])
    assert not turns


def test_a_row_gives_the_geometric_mean_and_the_worst():
    assert row("bf16", 1, [(8, 2), (3, 3)]) == "| bf16 | 1 | 2.000 | 1.000 | 8.0 / 2.0, 3.0 / 3.0 |"


def test_a_folder_is_taken_as_it_is(tmp_path):
    with checkout_of(str(tmp_path)) as folder:
        assert folder == tmp_path
