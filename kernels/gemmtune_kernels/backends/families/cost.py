"""The cost model: from what a launch has to do to an estimate of its time.

A launch is held up by whichever resource it strains most, and pays fixed costs besides. The
demands come from the kernel and the device's nominal rates; what each is worth was fitted to
recorded races, for each architecture, by `benchmarks/fit_cost_model.py`.
"""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gemmtune_kernels.backends.families.mainloops import mainloop_of
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.problem.roofline import dram_us, flops_per_us, groups_in_use
from gemmtune_kernels.values.device import DeviceClass
from gemmtune_kernels.values.rounding import ceil_div

WEIGHTS_FILE = Path(__file__).with_name("cost_model.json")
BOTTLENECK_SHARPNESS = 4
"""Bottlenecks combine as this norm: two that are close cost more than either alone."""

_SHARED_BYTES_PER_CYCLE = 128
_L2_BYTES_PER_SM_CYCLE = 32


class Work(NamedTuple):
    """One launch, as work items that each take one block through part of k for one tile."""

    items: int
    resident_blocks: int
    """How many blocks an SM can hold at once."""
    steps: float
    """Pipeline steps of one item."""
    flops_per_step: float
    load_bytes_per_step: float
    """From L2 into the SM."""
    shared_bytes_per_step: float
    """From shared memory into the tensor cores."""
    steps_in_flight: int
    tile_elements: int
    split_k: int = 1
    cluster: int = 1
    serial_ops_per_step: float = 1
    """Operations that one warp must finish, one after another, in each step."""
    overlaps_epilogue: bool = False
    parts_weight_readers: bool = False
    """Whether blocks that read the same weights lie far apart, and so fetch them twice."""

    def usable_sms(self, device: DeviceClass) -> int:
        """A cluster lies within one group of SMs, and few groups divide by more than two."""
        return device.sm_count if self.cluster <= 2 else ceil_div(device.sm_count * 8, 9)

    def waves(self, device: DeviceClass) -> int:
        return ceil_div(self.items, self.usable_sms(device) * self.resident_blocks)


class Bottlenecks(NamedTuple):
    dram: float
    dram_again: float
    tensor_cores: float
    shared_memory: float
    l2: float
    sm_port: float
    load_latency: float
    instruction_latency: float


class Overheads(NamedTuple):
    launch: float
    per_wave: float
    per_block: float
    per_step: float
    queued_bytes: float
    epilogue: float
    pipeline_fill: float
    split: float
    partial_sums: float
    wide_cluster: float


class Weights(NamedTuple):
    bottlenecks: Bottlenecks
    overheads: Overheads


PRIOR = Weights(
    Bottlenecks(1.1, 1.0, 1.3, 1.0, 1.0, 0.6, 0.8, 0.03),
    Overheads(2.5, 0.3, 0.05, 0.005, 0.05, 0.05, 1.0, 0.6, 0.1, 0.1),
)
"""Weights from first principles: where the fit starts, and what an unfitted family gets."""


def demands(work: Work, problem: Problem, device: DeviceClass) -> tuple[Bottlenecks, Overheads]:
    """Microseconds at nominal rates where the device has one, and plain counts elsewhere."""
    waves = work.waves(device)
    busiest_sm_items = ceil_div(work.items, work.usable_sms(device))
    busiest_sm_steps = busiest_sm_items * work.steps
    mean_sm_steps = work.items * work.steps / device.sm_count
    flops_us = work.flops_per_step * device.sm_count / flops_per_us(problem, device)
    shared_us = work.shared_bytes_per_step / (_SHARED_BYTES_PER_CYCLE * device.clock_mhz)
    load_us = work.load_bytes_per_step / (_L2_BYTES_PER_SM_CYCLE * device.clock_mhz)
    tile_kilo_elements = work.tile_elements / 1024
    is_split = work.split_k > 1
    return (
        Bottlenecks(
            dram=dram_us(problem, device),
            dram_again=dram_us(problem, device) * work.parts_weight_readers,
            tensor_cores=busiest_sm_steps * flops_us,
            shared_memory=busiest_sm_steps * shared_us,
            l2=mean_sm_steps * load_us,
            sm_port=busiest_sm_steps * load_us,
            load_latency=waves * work.steps / work.steps_in_flight,
            instruction_latency=waves * work.steps * work.serial_ops_per_step,
        ),
        Overheads(
            launch=1,
            per_wave=waves,
            per_block=busiest_sm_items,
            per_step=waves * work.steps,
            queued_bytes=load_us
            * work.steps_in_flight
            * min(busiest_sm_items, work.resident_blocks),
            epilogue=tile_kilo_elements * (1 if work.overlaps_epilogue else waves),
            pipeline_fill=load_us,
            split=is_split * waves,
            partial_sums=is_split * tile_kilo_elements * busiest_sm_items,
            wide_cluster=max(work.cluster - 2, 0)
            / work.resident_blocks
            * work.items
            / device.sm_count,
        ),
    )


def estimate_us(family: str, work: Work, problem: Problem, device: DeviceClass) -> float:
    bottlenecks, overheads = demands(work, problem, device)
    bottleneck_weights, overhead_weights = weights_for(model_name(family, problem), device.arch)
    strain = sum(
        (weight * demand) ** BOTTLENECK_SHARPNESS
        for weight, demand in zip(bottleneck_weights, bottlenecks, strict=True)
    )
    fixed_us = sum(w * demand for w, demand in zip(overhead_weights, overheads, strict=True))
    return float(strain ** (1 / BOTTLENECK_SHARPNESS) + fixed_us)


def model_name(family: str, problem: Problem) -> str:
    """Each family has its own weights for each way of reading B."""
    return f"{family}/{mainloop_of(problem).cost_model}"


def is_fitted(problem: Problem) -> bool:
    """Whether the model has seen races of such operands."""
    return problem.format.layout in mainloop_of(problem).fitted_layouts


def token_tiles(problem: Problem, tile_m: int) -> int:
    """How many tiles the rows are expected to take. A group's last is half empty on average."""
    if not problem.groups:
        return ceil_div(problem.m, tile_m)
    used = groups_in_use(problem)
    return round(max(used, problem.m / tile_m + used / 2))


@cache
def weights_for(model: str, arch: int) -> Weights:
    """An architecture without a fit borrows the nearest one's.

    Demands are already scaled by the card's own rates, and a fit has at least seen the family's
    code run, which `PRIOR` has not.
    """
    fits = {
        int(name.removeprefix("sm_")): models[model]
        for name, models in json.loads(WEIGHTS_FILE.read_text()).items()
        if model in models
    }
    if not fits:
        return PRIOR
    fit = fits[min(fits, key=lambda fitted_arch: abs(fitted_arch - arch))]
    return Weights(Bottlenecks(**fit["bottlenecks"]), Overheads(**fit["overheads"]))
