"""The Hopper family for many tokens: see `cuda/hopper/persistent.cu`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import gcd
from typing import Self

from gemmtune_kernels.backends.families.cost import Work
from gemmtune_kernels.backends.families.hopper import (
    BARRIER_AREA_BYTES,
    MAX_STAGES,
    WARPGROUP_THREADS,
    HopperKernel,
    Multicast,
    copies_tokens,
)
from gemmtune_kernels.backends.families.kernel import Setting
from gemmtune_kernels.backends.families.mainloops import (
    BYTES,
    HALVES,
    NIBBLES,
    WIDENED_BYTES,
    mainloop_of,
)
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.device import DeviceClass
from gemmtune_kernels.values.layout import MAX_ALIGNMENT_BYTES, Activation
from gemmtune_kernels.values.plan import COUNTER_BYTES, Axis, Grid, LaunchPlan, TensorMap
from gemmtune_kernels.values.rounding import ceil_div
from gemmtune_kernels.values.spec import LaunchSpec

_SPLITS = (1, 2, 4)
_MIN_STEPS_PER_PART = 4
_MIN_STAGES = 3
_REGISTERS_PER_SM = 65536
_STAGING_BYTES_PER_WARP = (8192, 6144, 4096, 2048)

_ALONE, _SHARE_WEIGHTS, _SHARE_TOKENS = (1, 1), (2, 1), (1, 2)
_ANY_CLUSTER = (_ALONE, _SHARE_WEIGHTS, _SHARE_TOKENS)
_COOPERATIVE, _PING_PONG = (2, 1), (1, 2)

# The width, whether the weights come first, (warpgroups, teams), clusters, (tile_m, tile_n)s.
_SHAPES = (
    (HALVES, 0, _COOPERATIVE, _ANY_CLUSTER, [(128, n) for n in (64, 80, 96, 112, 128, 160, 192)]),
    (HALVES, 0, _COOPERATIVE, _ANY_CLUSTER, [(128, 224), (128, 256), (256, 128), (256, 160)]),
    (HALVES, 0, _COOPERATIVE, (_ALONE, _SHARE_TOKENS), [(256, 64), (256, 112)]),
    (HALVES, 0, _PING_PONG, _ANY_CLUSTER, [(128, 128), (128, 160), (128, 192)]),
    (HALVES, 0, _PING_PONG, (_ALONE, _SHARE_WEIGHTS), [(64, 256)]),
    (HALVES, 1, _COOPERATIVE, (_ALONE, _SHARE_TOKENS), [(96, 256), (144, 256), (160, 256)]),
    (HALVES, 1, _PING_PONG, (_ALONE,), [(16, 128), (32, 128), (64, 128), (96, 128), (144, 128)]),
    (BYTES, 0, _COOPERATIVE, _ANY_CLUSTER, [(128, n) for n in (64, 96, 112, 128, 160, 192)]),
    (BYTES, 0, _COOPERATIVE, _ANY_CLUSTER, [(256, 112), (256, 128)]),
    (BYTES, 0, (3, 1), _ANY_CLUSTER, [(192, 128)]),
    (BYTES, 1, _COOPERATIVE, (_ALONE,), [(16, 128), (32, 128), (32, 256), (64, 256), (96, 128)]),
    (NIBBLES, 1, _COOPERATIVE, (_ALONE, _SHARE_TOKENS), [(m, 128) for m in (64, 128, 144)]),
    (NIBBLES, 1, _COOPERATIVE, (_ALONE, _SHARE_TOKENS), [(160, 128), (192, 128)]),
    (NIBBLES, 1, _COOPERATIVE, (_ALONE, _SHARE_TOKENS), [(m, 256) for m in (64, 80, 96, 128)]),
    (NIBBLES, 1, (3, 1), (_ALONE, _SHARE_TOKENS), [(64, 192), (80, 192), (128, 192)]),
    (NIBBLES, 1, (4, 1), (_ALONE,), [(16, 256), (32, 256)]),
    (WIDENED_BYTES, 1, _COOPERATIVE, (_ALONE, _SHARE_TOKENS), [(64, 128), (128, 128), (192, 128)]),
)


@dataclass(frozen=True)
class HopperPersistent(HopperKernel):
    family = "hopper_persistent"
    version = 1
    file = "hopper/persistent.cu"

    weights_first: int = 0
    cluster_m: int = 1
    cluster_n: int = 1

    @classmethod
    def variants(cls) -> Sequence[Self]:
        kernels = [
            cls(
                *tile,
                width.least_tile_k,
                width.weight_bits,
                *crew,
                unpacks_bytes=width.unpacks_bytes,
                weights_first=weights_first,
                cluster_m=cluster_m,
                cluster_n=cluster_n,
            )
            for width, weights_first, crew, clusters, tiles in _SHAPES
            for tile in tiles
            for cluster_m, cluster_n in clusters
        ]
        double_buffered = [
            replace(kernel, double_buffered=1)
            for kernel in kernels
            if kernel.width == BYTES and kernel.tile_m == 128 and kernel.tile_n <= 128
        ]
        scaling_sums = [
            replace(kernel, scales_sums=1, tile_k=256)
            for kernel in kernels
            if kernel.width == NIBBLES and kernel.tile_m == 16
        ]
        return [*kernels, *scaling_sums, *double_buffered]

    @property
    def transposed(self) -> bool:
        return bool(self.weights_first)

    @property
    def multicast(self) -> Multicast:
        return Multicast(self.cluster_m, self.cluster_n)

    def objections(self, problem: Problem, device: DeviceClass) -> Iterator[str]:
        yield from super().objections(problem, device)
        if self.cluster_n > 1 and copies_tokens(problem):
            yield "gathered tokens cannot be multicast"
        if self.cluster_m > 1 and self.copies_weights(problem):
            yield "weights from a pointer table cannot be multicast"
        if self.reads(problem) and self._needed_registers(problem) > self._registers(problem)[1]:
            yield "its sums leave too few registers for this problem"

    def settings(self, problem: Problem, device: DeviceClass) -> Iterator[Setting]:
        """The deepest pipeline, and the deepest that leaves room to stage a whole tile.

        Ping-pong hides its epilogue, and gains nothing from the latter.
        """
        room = device.shared_bytes_per_block - BARRIER_AREA_BYTES
        staging_options = [self._math_warps * _STAGING_BYTES_PER_WARP[-1]]
        if self.teams == 1:
            tile_bytes = self.tile_m * self.tile_n * (1 if problem.gated else 2)
            staging_options.append(max(tile_bytes, *staging_options))
        depths = {
            min((room - staging_bytes) // self.stage_bytes(problem), MAX_STAGES)
            for staging_bytes in staging_options
        }
        most_parts = 1 if problem.groups else max(self.steps(problem) // _MIN_STEPS_PER_PART, 1)
        for split_k, stages in product(_SPLITS, sorted(depths)):
            if split_k <= most_parts and stages >= _MIN_STAGES:
                yield Setting(split_k, stages)

    def workspace_bytes(self, setting: Setting, problem: Problem, device: DeviceClass) -> int:
        if setting.split_k == 1:
            return 0
        return COUNTER_BYTES + device.sm_count * self.tile_m * self.tile_n * 4

    def work(self, setting: Setting, problem: Problem, device: DeviceClass) -> Work:
        whole = self.tile_work(problem, setting.stages)._replace(overlaps_epilogue=self.teams > 1)
        full_waves, ragged_tiles = divmod(whole.items, device.sm_count)
        if ragged_tiles == 0 or device.sm_count // ragged_tiles <= setting.split_k // 2:
            return whole  # A smaller setting already splits as far as the idle SMs allow.
        parts = min(setting.split_k, device.sm_count // ragged_tiles)
        return whole._replace(
            items=full_waves * device.sm_count + ragged_tiles * parts,
            steps=whole.steps * (full_waves + 1 / parts) / (full_waves + 1),
            split_k=parts,
        )

    def plan(self, spec: LaunchSpec, problem: Problem, device: DeviceClass) -> LaunchPlan:
        cluster = self.cluster_m * self.cluster_n
        ring_bytes = BARRIER_AREA_BYTES + spec.stages * self.stage_bytes(problem)
        out_map = self._out_map(problem)
        loader_registers, math_registers = self._registers(problem)
        staging_bytes = max(
            total
            for per_warp in _STAGING_BYTES_PER_WARP
            if ring_bytes + (total := per_warp * self._math_warps) <= device.shared_bytes_per_block
        )
        return LaunchPlan(
            source=self.source(
                problem,
                stages=spec.stages,
                loader_registers=loader_registers,
                math_registers=math_registers,
                shared_bytes=ring_bytes + staging_bytes,
                staging_bytes=staging_bytes if out_map else 0,
                box_rows=out_map.axes[0].box if out_map else 0,
                box_columns=out_map.box_columns if out_map else 0,
            ),
            grid=Grid(
                self.tile_m * self.cluster_m,
                ceil_div(problem.n, self.tile_n * self.cluster_n) * cluster * spec.split_k,
                problem.groups,
                max_blocks=device.sm_count // cluster * cluster,
            ),
            threads=self.math_threads + WARPGROUP_THREADS,
            shared_bytes=ring_bytes + staging_bytes,
            cluster=cluster,
            tensor_maps=(*self.operand_maps(problem), out_map),
            n=problem.n,
            k=problem.k,
            split_k=spec.split_k,
            swizzle=spec.swizzle,
            stages=spec.stages,
        )

    @property
    def _math_warps(self) -> int:
        return self.math_threads // 32

    def _registers(self, problem: Problem) -> tuple[int, int]:
        """For a thread that loads and one that multiplies, out of those the block starts with."""
        copies_scales = problem.groups and self.scale_bytes(problem)
        loader = 72 if self.copies_rows(problem) else 56 if copies_scales else 40
        threads = self.math_threads + WARPGROUP_THREADS
        left = _REGISTERS_PER_SM // threads // 8 * 8 * threads - loader * WARPGROUP_THREADS
        return loader, left // self.math_threads // 8 * 8

    def _needed_registers(self, problem: Problem) -> int:
        return self.mainloop_registers(problem) + self._spare_registers(problem)

    def _spare_registers(self, problem: Problem) -> int:
        """What a multiplying thread needs beyond its mainloop's, if it is not to spill."""
        p = problem
        loads = p.bias or p.channel_scale or p.reads_c
        busy_epilogue = loads or p.activation is Activation.GELU or not self._out_map(p)
        spare = mainloop_of(problem).spare_registers
        if busy_epilogue:
            return spare.transposed_busy_epilogue if self.transposed else spare.busy_epilogue
        follows_other_teams_tiles = p.groups and self.teams > 1
        return spare.persistent + (12 if follows_other_teams_tiles else 0)

    def _out_map(self, problem: Problem) -> TensorMap | None:
        """Boxes of one warp's outputs; None where D must be written straight from registers."""
        whole_chunks = problem.d_alignment == MAX_ALIGNMENT_BYTES and problem.out_n % 8 == 0
        if problem.out_dtype.bits != 16 or not whole_chunks:
            return None
        shrink = 2 if problem.gated else 1
        if self.transposed:
            rows, columns = gcd(self.tile_m, 64), 16 // shrink
        else:
            rows, columns = 16, gcd(self.tile_n // shrink, 64)
        swizzle_bytes = 2 * columns if columns > 8 else 0
        return TensorMap("d", 2, problem.out_n, columns, (Axis(None, rows),), swizzle_bytes)
