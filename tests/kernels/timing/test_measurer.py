import itertools

import pytest

from gemmtune_kernels.timing.criteria import IterationCount
from gemmtune_kernels.timing.measurement import Status
from gemmtune_kernels.timing.measurer import Measurer
from gemmtune_kernels.values.errors import CudaError, GpuFault


@pytest.fixture
def launch(stream):
    """A spec is its own duration in µs."""
    return lambda spec, copy, handle: stream.run((spec, copy), spec)


def timed_samples(log):
    """The launches between each pair of events."""
    events = [index for index, entry in enumerate(log) if entry == "event"]
    return [log[start + 1 : stop] for start, stop in zip(events[::2], events[1::2], strict=True)]


def test_each_spec_gets_the_time_of_one_launch(launch):
    measurements = Measurer(IterationCount(4)).measure([30, 10, 20], launch, copies=3)
    assert [m.samples_us for m in measurements] == [pytest.approx([t] * 4) for t in (30, 10, 20)]
    assert Measurer().measure_one(5, launch).median_us == pytest.approx(5)
    assert Measurer().measure([], launch) == []


def test_rounds_are_interleaved_in_changing_order_over_whole_rotations(stream, launch):
    specs = [10, 11, 12, 13]
    Measurer(IterationCount(20)).measure(specs, launch, copies=3)
    samples = timed_samples(stream.log)[-80:]
    rounds = [tuple(sample[0][0] for sample in samples[i : i + 4]) for i in range(0, 80, 4)]
    assert all(sorted(order) == specs for order in rounds)
    assert len(set(rounds)) > 3
    assert {tuple(copy for _, copy in sample) for sample in samples} == {(0, 1, 2) * 9}


def test_a_round_is_queued_whole_behind_a_lead_in_before_any_wait(stream, launch):
    Measurer(IterationCount(2)).measure([5000, 6000, 7000], launch)
    kinds = [entry if isinstance(entry, str) else "launch" for entry in stream.log]
    last_round = ["launch", *["event", "launch", "event"] * 3, *["wait"] * 3, "drain"]
    assert kinds[-len(last_round) - 1 :] == ["wait", *last_round]


def test_the_gpu_is_kept_busy_while_a_short_round_is_read(stream, launch):
    Measurer(IterationCount(2)).measure([300], launch)
    assert stream.log[-4:] == ["event", (300, 0), "wait", "drain"]


@pytest.mark.parametrize("good_launches", [0, 1], ids=["alone", "in capture"])
def test_a_refused_launch_fails_only_its_own_spec(stream, launch, good_launches):
    calls = itertools.count()

    def refusing(spec, copy, handle):
        if spec == 1 and next(calls) >= good_launches:
            raise CudaError("too many registers")
        launch(spec, copy, handle)

    failed, fine = Measurer().measure([1, 2], refusing)
    assert (failed.status, failed.failure) == (Status.FAILED, "too many registers")
    assert fine.median_us == pytest.approx(2)


def test_a_cold_run_launches_once_and_a_fault_is_not_swallowed(stream, launch):
    assert Measurer().cold_run(8, launch).samples_us == pytest.approx([8])
    assert timed_samples(stream.log) == [[(8, 0)]]

    def faulting(spec, copy, handle):
        raise GpuFault("illegal address")

    with pytest.raises(GpuFault):
        Measurer().cold_run(8, faulting)
