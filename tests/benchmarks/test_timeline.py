import numpy
import pytest

pytest.importorskip("torch")

from benchmarks import timeline
from gemmtune import Context, Problem
from gemmtune_kernels.runtime.compiler import compile_kernel


def test_a_block_runs_from_its_first_warps_entry_to_its_last_warps_exit():
    marks = numpy.zeros((2, len(timeline.EVENTS) + 1, timeline.WARPS), numpy.int64)
    marks[:, :-1, 0] = [[1000, 2000, 3000, 4000, 5000], [1200, 2200, 3200, 4200, 7000]]
    marks[:, :-1, 3] = marks[:, :-1, 0] + 400
    marks[:, -1, 0] = 7
    blocks, entry, first_byte, *_, leaving = timeline.cells(marks, origin_ns=1000)
    assert blocks == "2 on 1 SMs, at most 2 on one"
    assert (entry, first_byte, leaving) == ("0.0 / 0.1 / 0.2", "1.0 / 1.1 / 1.2", "4.4 / 5.4 / 6.4")


def test_only_a_marked_kernel_has_marks():
    context = Context("h100", Problem(16, 4096, 4096, "w4a16"))
    source = context.plan(context.estimate(timeline.SMALL_ONLY)).source
    marked = compile_kernel(timeline.marked(source, blocks=128, place=0), 90)
    assert b"timeline_marks" in marked.image
    assert not marked.flaws
    assert b"timeline_marks" not in compile_kernel(source, 90).image
