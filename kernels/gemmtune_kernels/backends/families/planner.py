"""Which of our kernels can run a problem on a device class, with what settings, and how fast."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from gemmtune_kernels.backends.backend import Estimate, layout_objection
from gemmtune_kernels.backends.families import all_kernels, cost, kernel_of
from gemmtune_kernels.backends.families.kernel import Kernel, Setting
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.device import DeviceClass
from gemmtune_kernels.values.errors import InfeasibleSpec
from gemmtune_kernels.values.rounding import ceil_div
from gemmtune_kernels.values.spec import LaunchSpec

MAX_SWIZZLE = 5
_RACED_SWIZZLES = (3, 4)
_MAX_WAVES_TO_SPLIT = 8
_TILE_SIZES_WORTH_TRYING = 4
"""Token tiles this many times smaller than the best fit are still raced."""


class Filtered(NamedTuple):
    feasible: list[Kernel]
    dropped: dict[Kernel, str]


@dataclass(slots=True)
class Planner:
    problem: Problem
    device: DeviceClass

    def candidates(self, kernels: Iterable[Kernel]) -> list[Estimate]:
        return [
            Estimate(swizzled, time_us)
            for kernel in self.filter(kernels).feasible
            for spec, time_us in self.populate(kernel)
            for swizzled in self.swizzle(spec, _RACED_SWIZZLES)
        ]

    def filter(self, kernels: Iterable[Kernel]) -> Filtered:
        reasons = {kernel: self.objection(kernel) for kernel in kernels}
        able = [kernel for kernel, reason in reasons.items() if reason is None]
        for family in {kernel.family for kernel in able}:
            reasons.update(self._misfits([kernel for kernel in able if kernel.family == family]))
        return Filtered(
            feasible=[kernel for kernel, reason in reasons.items() if reason is None],
            dropped={kernel: reason for kernel, reason in reasons.items() if reason},
        )

    def populate(self, kernel: Kernel) -> Iterator[Estimate]:
        problem, device = self.problem, self.device
        swizzle = min(_RACED_SWIZZLES[0], self._widest_swizzle(kernel))
        for setting in self._settings(kernel):
            work = kernel.work(setting, problem, device)
            idle_split = work.split_k == 1 or work.waves(device) > _MAX_WAVES_TO_SPLIT
            if setting.split_k > 1 and idle_split:
                continue
            spec = kernel.spec(setting, kernel.workspace_bytes(setting, problem, device), swizzle)
            yield Estimate(spec, cost.estimate_us(kernel.family, work, problem, device))

    def swizzle(self, spec: LaunchSpec, levels: Iterable[int]) -> list[LaunchSpec]:
        widest = self._widest_swizzle(kernel_of(spec))
        distinct = dict.fromkeys(min(level, widest) for level in levels if level >= 0)
        return [replace(spec, swizzle=level) for level in distinct]

    def adopt(self, spec: LaunchSpec) -> LaunchSpec:
        kernel, setting = kernel_of(spec), Setting(spec.split_k, spec.stages)
        if objection := _first_objection(kernel, self.problem, self.device):
            raise InfeasibleSpec(f"{spec} cannot run {self.problem}: {objection}")
        if setting not in self._settings(kernel) or not 0 <= spec.swizzle <= MAX_SWIZZLE:
            raise InfeasibleSpec(
                f"{spec} has a split, depth, swizzle or order unfit for {self.problem}"
            )
        workspace_bytes = kernel.workspace_bytes(setting, self.problem, self.device)
        if workspace_bytes == spec.workspace_bytes:
            return spec
        return replace(spec, workspace_bytes=workspace_bytes)

    def gains_from_overlap(self, spec: LaunchSpec) -> bool:
        setting = Setting(spec.split_k, spec.stages)
        return kernel_of(spec).gains_from_overlap(setting, self.problem, self.device)

    def objection(self, kernel: Kernel) -> str | None:
        if objection := _first_objection(kernel, self.problem, self.device):
            return objection
        if any(self._settings(kernel)):
            return None
        if any(kernel.settings(self.problem, self.device)):
            return "it does not sum in the batch-invariant order"
        return "its pipeline does not fit in shared memory, or k is too short for it"

    def _settings(self, kernel: Kernel) -> Iterator[Setting]:
        settings = kernel.settings(self.problem, self.device)
        if not self.problem.batch_invariant:
            return settings
        order = _invariant_order(self.problem.key, self.device)
        return (each for each in settings if order and kernel.reduction_order(each) == order)

    def _misfits(self, family: list[Kernel]) -> dict[Kernel, str]:
        """Kernels whose token tile is mostly padding, or that read the weights far too often."""
        rows = self._rows_per_group()
        sizes = {kernel.tile_m for kernel in family}
        best_fit = min((size for size in sizes if size >= rows), default=max(sizes))
        return {
            kernel: f"a tile of {kernel.tile_m} tokens suits {rows} rows badly"
            for kernel in family
            if not best_fit / _TILE_SIZES_WORTH_TRYING <= kernel.tile_m <= best_fit
        }

    def _rows_per_group(self) -> int:
        """Twice the mean with groups, since routing is uneven."""
        problem = self.problem
        return min(problem.m, 2 * ceil_div(problem.m, max(problem.groups, 1)))

    def _widest_swizzle(self, kernel: Kernel) -> int:
        token_tiles = max(ceil_div(self._rows_per_group(), kernel.tile_m), 1)
        return min((token_tiles - 1).bit_length(), MAX_SWIZZLE)


def _first_objection(kernel: Kernel, problem: Problem, device: DeviceClass) -> str | None:
    unread = layout_objection(kernel.layouts, problem)
    return unread or next(kernel.objections(problem, device), None)


@lru_cache(maxsize=1024)
def _invariant_order(key: str, device: DeviceClass) -> str | None:
    """The order of the first kernel in the registry that has one and can run the key."""
    problem = Problem.from_key(key, m=1)
    orders = (
        kernel.reduction_order(setting)
        for kernel in all_kernels()
        if not _first_objection(kernel, problem, device)
        for setting in kernel.settings(problem, device)
    )
    return next(filter(None, orders), None)
