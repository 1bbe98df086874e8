"""The time of one launch of a layer, with cuBLAS and with gemmtune, and where each comes from."""

from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from gemmtune.protocol.answer import Answer, Constraints, Source
from gemmtune.protocol.index import KernelIndex
from gemmtune_kernels import backends
from gemmtune_kernels.planning.context import Context
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.problem.roofline import groups_in_use
from gemmtune_kernels.values.device import DeviceClass
from gemmtune_kernels.values.errors import InfeasibleSpec
from gemmtune_kernels.values.layout import MAX_ALIGNMENT_BYTES
from gemmtune_kernels.values.rounding import ceil_div
from gemmtune_server.estimates.cublas import LAUNCH_US, cublas_us, in_16_bits
from gemmtune_server.estimates.power import power_floor_us
from gemmtune_server.roofline import floor_us, matrices_read_in_race
from gemmtune_server.workloads import ModelLayer


class Basis(StrEnum):
    """Where a time comes from."""

    MEASURED = "measured"
    NEAREST = "nearest"
    """It was measured at another m, and scaled to this one by the cost model."""
    ESTIMATED = "estimated"


class Time(NamedTuple):
    us: float
    basis: Basis


class LayerEstimate(NamedTuple):
    """Its times are those of one launch."""

    layer: ModelLayer
    problem: Problem
    baseline: Time
    tuned: Time
    floor_us: float

    @property
    def excess_us(self) -> float:
        """What all its launches in a step take beyond their floor."""
        return self.layer.count * (self.tuned.us - self.floor_us)


def estimate_layer(layer: ModelLayer, tokens: int, index: KernelIndex) -> LayerEstimate:
    """Raises InfeasibleSpec if nothing can run the layer on the index's device."""
    problem, device = layer.problem(tokens), index.device
    own_rows = problem.with_m(ceil_div(problem.m, layer.expert_ranks))
    matrices_read = _experts_chosen(layer, tokens)
    floor = floor_us(own_rows, device, matrices_read)
    try:
        tuned = _scaled(_tuned(problem, index), problem, own_rows, device)
    except InfeasibleSpec as error:
        raise InfeasibleSpec(f"{layer.name}: {error}") from None
    # A race and the cost model route rows in ways of their own, which reach fewer experts.
    assumed = groups_in_use if tuned.basis is Basis.ESTIMATED else matrices_read_in_race
    growth = floor / floor_us(own_rows, device, assumed(own_rows))
    tuned = tuned._replace(us=tuned.us + max(tuned.us - LAUNCH_US, 0) * (growth - 1))
    baseline = _baseline(in_16_bits(own_rows), index, matrices_read)
    return LayerEstimate(layer, problem, baseline, tuned, floor)


def _experts_chosen(layer: ModelLayer, tokens: int) -> float:
    """Of this GPU's, if a token is as likely to choose one expert as another. 1 if dense."""
    experts = max(layer.one_token.groups, 1)
    chance = min(layer.one_token.m / (experts * layer.expert_ranks), 1)
    return max(experts * (1 - (1 - chance) ** tokens), 1)  # A step waits for a GPU that has work.


def _tuned(problem: Problem, index: KernelIndex) -> Time:
    """That of the kernel that a lookup gets, or else of the one that tuning is expected to find."""
    answers = index.stored_answers(problem, Constraints(), launched_elsewhere=True)
    answer = served = next(answers, None)
    # A pin has no time, but the result beside it may have timed its kernel.
    if served and served.time_us is None:
        answer = next((each for each in answers if _is_same_choice(each, served)), None)
    if answer is None or answer.time_us is None or answer.measured_m is None:
        return Time(_modelled_us(problem, index.device), Basis.ESTIMATED)
    if answer.source is Source.MEASURED:
        return Time(answer.time_us, Basis.MEASURED)
    raced = problem.with_m(answer.measured_m)
    return _scaled(Time(answer.time_us, Basis.NEAREST), raced, problem, index.device)


def _scaled(time: Time, timed: Problem, wanted: Problem, device: DeviceClass) -> Time:
    """From one m to another, by the cost model."""
    if timed == wanted:
        return time
    growth = _modelled_us(wanted, device) / _modelled_us(timed, device)
    return Time(time.us * growth, Basis.NEAREST if time.basis is Basis.MEASURED else time.basis)


def _is_same_choice(answer: Answer, pin: Answer) -> bool:
    return (answer.spec, answer.measured_m) == (pin.spec, pin.measured_m)


def _baseline(plain: Problem, index: KernelIndex, matrices_read: float) -> Time:
    """Only a race of this very GEMM has timed cuBLAS: that of another type has another baseline."""
    for best in () if plain.groups else index.bests(plain.key, plain.m):
        if best.baseline_us:
            return Time(best.baseline_us, Basis.MEASURED)
    burst_us = cublas_us(plain, index.device, matrices_read)
    return Time(max(burst_us, power_floor_us(plain, index.device)), Basis.ESTIMATED)


@lru_cache(maxsize=8192)
def _modelled_us(problem: Problem, device: DeviceClass) -> float:
    """The fastest of our kernels and cuBLAS. An optional backend counts only if they cannot."""
    context = Context(device, problem)
    candidates = context.candidates()
    times_us = [us for spec, us in candidates if not backends.is_optional(spec.family)]
    alignment = min(problem.a_alignment, problem.b_alignment, problem.d_alignment)
    # The model has not seen the slower kernels that cuBLAS takes for operands that are unaligned.
    if backends.baseline(problem, device) and (alignment == MAX_ALIGNMENT_BYTES or not times_us):
        times_us.append(cublas_us(problem, device))
    if not (times_us or candidates):
        context.estimate()  # It raises, and says why nothing can run the problem.
    return max(min(times_us or [us for _, us in candidates]), power_floor_us(problem, device))
