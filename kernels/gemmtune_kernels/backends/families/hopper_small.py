"""The Hopper family for few tokens: see `cuda/hopper/small.cu`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from gemmtune_kernels.backends.families.cost import Work
from gemmtune_kernels.backends.families.hopper import (
    BARRIER_AREA_BYTES,
    MAX_STAGES,
    WARPGROUP_THREADS,
    HopperKernel,
)
from gemmtune_kernels.backends.families.kernel import Setting, blocks_that_fit
from gemmtune_kernels.backends.families.mainloops import (
    BYTES,
    HALVES,
    NIBBLES,
    WIDENED_BYTES,
    mainloop_of,
)
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.device import DRIVER_BYTES_PER_BLOCK, WARP_THREADS, DeviceClass
from gemmtune_kernels.values.layout import Striding
from gemmtune_kernels.values.plan import Grid, LaunchPlan
from gemmtune_kernels.values.rounding import ceil_div, round_up
from gemmtune_kernels.values.spec import LaunchSpec

_SPLITS = (1, 2, 3, 4, 5, 6, 8)
_PATCH_ELEMENTS = 16 * 8
_MOST_RESIDENT_BLOCKS = 4

# The width, token tiles, then each shape as (tile_n, tile_k, warpgroups, teams).
_SHAPES = (
    (HALVES, (8, 16), ((64, 64, 1, 1), (64, 128, 1, 1), (64, 256, 1, 1), (128, 128, 2, 1))),
    (HALVES, (32, 48, 64), ((64, 64, 1, 1), (64, 128, 1, 1), (128, 64, 2, 1), (128, 128, 2, 1))),
    (HALVES, (64,), ((256, 64, 2, 1),)),
    (HALVES, (96, 128), ((64, 64, 1, 1), (128, 64, 2, 1), (192, 64, 3, 1))),
    (HALVES, (256,), ((128, 64, 2, 1),)),
    (BYTES, (8, 16, 32), ((64, 128, 1, 1), (64, 256, 1, 1), (64, 256, 1, 2), (128, 128, 2, 1))),
    (BYTES, (48, 64), ((64, 128, 1, 1), (64, 256, 1, 1), (128, 128, 2, 1))),
    (BYTES, (128,), ((64, 128, 1, 1),)),
    (NIBBLES, (8, 16), ((64, 256, 1, 4),)),
    (NIBBLES, (8, 16, 32), ((64, 128, 1, 1), (64, 256, 1, 2), (128, 128, 2, 1))),
    (NIBBLES, (8, 16, 32), ((128, 256, 2, 1), (128, 256, 2, 2), (256, 128, 4, 1))),
    (NIBBLES, (24,), ((64, 128, 1, 1), (128, 128, 2, 1), (128, 256, 2, 1))),
    (NIBBLES, (48, 64), ((64, 128, 1, 1), (128, 128, 2, 1), (192, 128, 3, 1), (256, 128, 4, 1))),
    (NIBBLES, (80, 96, 128), ((128, 128, 2, 1), (192, 128, 3, 1))),
    (NIBBLES, (80, 128), ((64, 128, 1, 1),)),
    (WIDENED_BYTES, (8, 16), ((64, 128, 1, 1), (64, 256, 1, 2), (128, 128, 2, 1))),
    (WIDENED_BYTES, (32, 64), ((64, 128, 1, 1), (128, 128, 2, 1))),
    (WIDENED_BYTES, (128,), ((128, 128, 2, 1),)),
)
# With 16 tokens `mma.sync` already loses to wgmma, since each warp reads them for itself.
_WARP_MMA_SHAPES = (
    (NIBBLES, (8,), ((64, 128, 1, 1), (64, 256, 1, 2), (64, 256, 1, 4))),
    (NIBBLES, (8,), ((128, 128, 1, 1), (128, 128, 1, 2), (256, 128, 2, 1))),
    (WIDENED_BYTES, (8,), ((64, 128, 1, 1), (64, 256, 1, 2), (128, 128, 1, 1))),
)


@dataclass(frozen=True)
class HopperSmall(HopperKernel):
    family = "hopper_small"
    version = 1
    file = "hopper/small.cu"

    @classmethod
    def variants(cls) -> Sequence[Self]:
        return [
            cls(
                *(tile_m, tile_n, tile_k, width.weight_bits, warpgroups, teams, scales_sums),
                unpacks_bytes=width.unpacks_bytes,
                warp_mma=warp_mma,
            )
            for warp_mma, table in enumerate((_SHAPES, _WARP_MMA_SHAPES))
            for width, token_tiles, shapes in table
            for tile_m in token_tiles
            for tile_n, tile_k, warpgroups, teams in shapes
            for scales_sums in ((0, 1) if width.is_unpacked and tile_m <= 24 else (0,))
        ]

    @property
    def transposed(self) -> bool:
        return True

    def objections(self, problem: Problem, device: DeviceClass) -> Iterator[str]:
        yield from super().objections(problem, device)
        if self.reads(problem) and self._most_resident_blocks(problem) == 0:
            yield "its sums leave too few registers for this problem"

    def settings(self, problem: Problem, device: DeviceClass) -> Iterator[Setting]:
        """For each split, the deepest pipelines with which one, two, … blocks share an SM."""
        sizes = self.steps(problem), self.stage_bytes(problem), self._most_resident_blocks(problem)
        return iter(_settings(self, *sizes, device.shared_bytes_per_sm))

    def reduction_order(self, setting: Setting) -> str | None:
        return super().reduction_order(setting) if self.teams == 1 else None

    def gains_from_overlap(self, setting: Setting, problem: Problem, device: DeviceClass) -> bool:
        """Not if its blocks need the even spread that a launch on an idle GPU gives them."""
        blocks = self._grid(problem, setting.split_k).blocks(problem.m)
        is_sparse = not problem.groups and setting.split_k == 1 and 2 * blocks <= device.sm_count
        may_pile_up = self._padded_bytes(setting, problem, device) < _bytes_that_spread(
            blocks, device
        )
        # Blocks that only wait for memory do not mind sharing an SM.
        loses_by_placement = is_sparse or (may_pile_up and self.width.is_unpacked)
        return not loses_by_placement and super().gains_from_overlap(setting, problem, device)

    def can_sort(self, problem: Problem) -> bool:
        """So few choices leave a group few rows, and wider tiles would only carry the code."""
        return problem.a_striding in (Striding.BLOCKED, Striding.INDEXED) and self.tile_m <= 16

    def work(self, setting: Setting, problem: Problem, device: DeviceClass) -> Work:
        block_bytes = self._shared_bytes(setting, problem) + DRIVER_BYTES_PER_BLOCK
        resident = min(
            device.shared_bytes_per_sm // block_bytes, self._most_resident_blocks(problem)
        )
        whole = self.tile_work(problem, setting.stages)
        return whole._replace(
            items=whole.items * setting.split_k,
            resident_blocks=resident,
            steps=ceil_div(self.steps(problem), setting.split_k),
            split_k=setting.split_k,
            cluster=setting.split_k,
            serial_ops_per_step=whole.serial_ops_per_step / self.teams,
        )

    def plan(self, spec: LaunchSpec, problem: Problem, device: DeviceClass) -> LaunchPlan:
        return LaunchPlan(
            source=self.source(
                problem,
                split_k=spec.split_k,
                reserved_bytes=self._reserved(spec.split_k),
                inbox_bytes=self._inbox_bytes(spec.split_k),
                threads=self._threads(problem),
                min_resident_blocks=self._most_resident_blocks(problem),
            ),
            grid=self._grid(problem, spec.split_k),
            threads=self._threads(problem),
            shared_bytes=self._padded_bytes(Setting(spec.split_k, spec.stages), problem, device),
            cluster=spec.split_k,
            tensor_maps=self.operand_maps(problem),
            n=problem.n,
            k=problem.k,
            split_k=spec.split_k,
            swizzle=spec.swizzle,
            stages=spec.stages,
            can_sort=self.can_sort(problem),
        )

    def _grid(self, problem: Problem, split_k: int) -> Grid:
        return Grid(self.tile_m, ceil_div(problem.n, self.tile_n) * split_k, problem.groups)

    def _inbox_bytes(self, split_k: int) -> int:
        if split_k * self.teams == 1:
            return 0
        patches = round_up(self.tile_m * self.tile_n // _PATCH_ELEMENTS, split_k)
        return patches * self.teams * _PATCH_ELEMENTS * 4

    def _reserved(self, split_k: int) -> int:
        """A small inbox gets bytes of its own, and a large one reuses the ring."""
        return 0 if self.tile_m > 32 else round_up(self._inbox_bytes(split_k), 1024)

    def _shared_bytes(self, setting: Setting, problem: Problem) -> int:
        ring_bytes = self._reserved(setting.split_k) + setting.stages * self.stage_bytes(problem)
        return BARRIER_AREA_BYTES + max(ring_bytes, self._inbox_bytes(setting.split_k))

    def _padded_bytes(self, setting: Setting, problem: Problem, device: DeviceClass) -> int:
        needed_bytes = self._shared_bytes(setting, problem)
        if setting.split_k > 2:  # Wider clusters need slack to fit their groups of SMs.
            return needed_bytes
        blocks = self._grid(problem, setting.split_k).blocks(problem.m)
        return max(needed_bytes, _bytes_that_spread(blocks, device))

    def _threads(self, problem: Problem) -> int:
        loading_threads = min(self.copy_threads(problem) + WARP_THREADS, WARPGROUP_THREADS)
        return self.math_threads + loading_threads

    def _most_resident_blocks(self, problem: Problem) -> int:
        """As many as leave each thread the registers it needs; the compiler is held to this."""
        spare = mainloop_of(problem).spare_registers.small + (12 if problem.groups else 0)
        for_adding_parts = 56 if self.teams == 1 else 72
        registers = max(self.mainloop_registers(problem) + spare, for_adding_parts)
        return min(blocks_that_fit(self._threads(problem), registers), _MOST_RESIDENT_BLOCKS)


def _bytes_that_spread(blocks: int, device: DeviceClass) -> int:
    """With this much shared memory each, no SM can take more than its share of the blocks.

    A launch that starts early would otherwise pile them up on the first SMs that have room.
    """
    return device.shared_bytes_per_sm // (ceil_div(max(blocks, 1), device.sm_count) + 1)


@lru_cache(maxsize=4096)
def _settings(
    kernel: HopperSmall, steps: int, stage_bytes: int, most_blocks: int, shared_bytes_per_sm: int
) -> tuple[Setting, ...]:
    """Remembered, since every lookup checks its answer against them."""
    teams, settings = kernel.teams, []
    for split_k in _SPLITS:
        if split_k * teams > steps:
            break
        fixed_bytes = BARRIER_AREA_BYTES + DRIVER_BYTES_PER_BLOCK + kernel._reserved(split_k)
        enough = round_up(max(ceil_div(steps, split_k), 2 * teams), teams)
        depths = set()
        for blocks in range(1, most_blocks + 1):
            room = shared_bytes_per_sm // blocks - fixed_bytes
            depths.add(min(room // stage_bytes, enough, MAX_STAGES) // teams * teams)
        least = min(enough, max(3, 2 * teams))
        settings += [Setting(split_k, stages) for stages in sorted(depths) if stages >= least]
    return tuple(settings)
