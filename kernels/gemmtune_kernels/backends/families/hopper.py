"""What the Hopper families have in common. It mirrors `cuda/hopper/geometry.cuh`."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from gemmtune_kernels.backends.families.cost import Work, token_tiles
from gemmtune_kernels.backends.families.kernel import (
    Kernel,
    Setting,
    concatenated,
    linear_layer_objections,
)
from gemmtune_kernels.backends.families.mainloops import (
    HopperTile,
    Width,
    find_mainloop,
    mainloop_of,
)
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.device import WARP_THREADS, DeviceClass
from gemmtune_kernels.values.dtypes import Element
from gemmtune_kernels.values.layout import GATE_INTERLEAVE, Striding
from gemmtune_kernels.values.plan import Axis, KernelSource, RowTiles, TensorMap
from gemmtune_kernels.values.rounding import ceil_div

STRIP_ROWS = 64
WARPGROUP_THREADS = 4 * WARP_THREADS
BARRIER_AREA_BYTES = 1024
MAX_STAGES = 24
_SLAB_ROW_BYTES = 128
_MOST_TOKENS_FOR_ONE_WARP = 32
_MOST_WIDTHS = 4


class Multicast(NamedTuple):
    """How many blocks of a cluster share an operand."""

    along_m: int
    along_n: int


@dataclass(frozen=True)
class HopperKernel(Kernel):
    tile_k: int
    weight_bits: int = 16
    warpgroups: int = 1
    """Those that share one tile."""
    teams: int = 1
    """Sets of such warpgroups that take turns."""
    scales_sums: int = 0
    """Apply integer weights' scales to each group's sums, rather than to each weight."""
    double_buffered: int = 0
    """Start on the next FP8 block before adding the last."""
    unpacks_bytes: int = 0
    """With `weight_bits`, this is its `Width`."""
    warp_mma: int = field(default=0, kw_only=True)
    """Multiply unpacked weights by `mma.sync`, rather than by wgmma."""

    @property
    def width(self) -> Width:
        return Width(self.weight_bits, self.unpacks_bytes)

    @property
    def multicast(self) -> Multicast:
        return Multicast(1, 1)

    @property
    def mma_n(self) -> int:
        return self.tile_m if self.transposed else self.tile_n

    @property
    def math_threads(self) -> int:
        return self.teams * self.warpgroups * WARPGROUP_THREADS

    def objections(self, problem: Problem, device: DeviceClass) -> Iterator[str]:
        if not device.has_wgmma:
            yield "it needs sm_90"
        if self.reads(problem):
            yield from mainloop_of(problem).hopper_objections(problem, self._tile)
        else:
            yield f"it takes {self.width}"
        yield from linear_layer_objections(problem)
        if self.warp_mma and problem.a_dtype.bits != 16:
            yield "it takes 16-bit activations"
        if problem.k == 0:
            yield "k is zero"
        if concatenated(problem) and self._weight_share_rows % (2 * GATE_INTERLEAVE):
            yield "its multicast would part gate rows from their up rows"

    def reads(self, problem: Problem) -> bool:
        """Whether the problem's mainloop is among those that this kernel can be compiled with."""
        mainloop = find_mainloop(problem)
        return bool(mainloop and mainloop.width == self.width)

    def reduction_order(self, setting: Setting) -> str | None:
        return None if setting.split_k > 1 or self.scales_sums or self.warp_mma else "wgmma"

    def gains_from_overlap(self, setting: Setting, problem: Problem, device: DeviceClass) -> bool:
        """Not if several tiles of tokens share 16-bit weights through L2."""
        cluster_rows = self.tile_m * self.multicast.along_m
        return self.weight_bits < 16 or _mean_group_rows(problem) <= cluster_rows

    def can_sort(self, problem: Problem) -> bool:
        """As in `LaunchPlan`."""
        return False

    def mma_widths(self, problem: Problem) -> range:
        """Those that a tile may be multiplied at, the widest first. Each has a loop of its own."""
        narrows = self.transposed and mainloop_of(problem).narrows(problem, self._tile)
        widths = range(self.mma_n, self.mma_n // 2 - 1, -8 if self.mma_n <= 128 else -16)
        return widths[: _MOST_WIDTHS if narrows else 1]

    def steps(self, problem: Problem) -> int:
        return ceil_div(problem.k, self.tile_k)

    def stage_bytes(self, problem: Problem) -> int:
        return self._token_bytes(problem) + self._weight_bytes(problem) + self.scale_bytes(problem)

    def scale_bytes(self, problem: Problem) -> int:
        return mainloop_of(problem).hopper_scale_bytes(problem, self._tile)

    def mainloop_registers(self, problem: Problem) -> int:
        return mainloop_of(problem).hopper_registers(problem, self._tile)

    def copies_weights(self, problem: Problem) -> bool:
        """Whether threads must fetch the weights, since a tensor map cannot follow a table."""
        return problem.b_striding is Striding.TABLE and mainloop_of(problem).reads_rows

    def copies_rows(self, problem: Problem) -> bool:
        return copies_tokens(problem) or self.copies_weights(problem)

    def copy_threads(self, problem: Problem) -> int:
        """Those that fetch what TMA cannot. One warp is enough for scales, or a few tokens."""
        many_tokens = copies_tokens(problem) and self.tile_m > _MOST_TOKENS_FOR_ONE_WARP
        if many_tokens or self.copies_weights(problem):
            return WARPGROUP_THREADS
        return WARP_THREADS if copies_tokens(problem) or self.scale_bytes(problem) else 0

    def tiles(self, problem: Problem) -> int:
        """Those that a launch is expected to compute, padding of clusters included."""
        along_m, along_n = self.multicast
        column_tiles = ceil_div(problem.n, self.tile_n * along_n) * along_n
        return token_tiles(problem, self.tile_m * along_m) * along_m * column_tiles

    def tile_work(self, problem: Problem, stages: int) -> Work:
        """One block to an SM, and whole tiles."""
        along_m, along_n = self.multicast
        token_bytes, weight_bytes = self._token_bytes(problem), self._weight_bytes(problem)
        first_bytes, second_bytes = (
            (weight_bytes, token_bytes) if self.transposed else (token_bytes, weight_bytes)
        )
        strips = self.tile_m * self.tile_n // self.mma_n // STRIP_ROWS
        mma_share = self._usual_width(problem) / self.mma_n
        relief = 0.8 ** (self.scales_sums + self.double_buffered + self.warp_mma)
        return Work(
            items=self.tiles(problem),
            resident_blocks=1,
            steps=self.steps(problem),
            flops_per_step=2 * self.tile_m * self.tile_n * self.tile_k * mma_share,
            load_bytes_per_step=token_bytes / along_n + weight_bytes / along_m,
            shared_bytes_per_step=first_bytes + strips * second_bytes * mma_share,
            steps_in_flight=stages - 1,
            tile_elements=self.tile_m * self.tile_n,
            serial_ops_per_step=strips / self.warpgroups * self.tile_k / 64 * relief,
            parts_weight_readers=along_n > 1 and problem.m > self.tile_m * max(problem.groups, 1),
        )

    def operand_maps(self, problem: Problem) -> tuple[TensorMap | None, ...]:
        """As `OperandMaps` in `cuda/hopper/sources.cuh` lists them."""
        return *self._token_maps(problem), self._weight_map(problem)

    def source(self, problem: Problem, **more_defines: int) -> KernelSource:
        along_m, along_n = self.multicast
        widths = self.mma_widths(problem)
        return super().source(
            problem,
            transposed=self.transposed,
            preloads_row_scales=True,
            token_bits=problem.a_dtype.bits,
            integer_sums=problem.a_dtype is Element.I8,
            **{f"wgmma_n{i}": widths[min(i, len(widths) - 1)] for i in range(_MOST_WIDTHS)},
            most_narrowed_rows=self._most_narrowed_rows(problem),
            cluster_m=along_m,
            cluster_n=along_n,
            copy_threads=self.copy_threads(problem),
            stage_bytes=self.stage_bytes(problem),
            barrier_area_bytes=BARRIER_AREA_BYTES,
            max_stages=MAX_STAGES,
            can_sort=self.can_sort(problem),
            **more_defines,
        )

    @cached_property
    def _tile(self) -> HopperTile:
        strips = self.tile_m * self.tile_n // self.mma_n // STRIP_ROWS // self.warpgroups
        return HopperTile(
            self.tile_m,
            self.tile_n,
            self.tile_k,
            self.transposed,
            strips,
            self.mma_n // 2,
            self.scales_sums,
            self.double_buffered,
        )

    @property
    def _weight_share_rows(self) -> int:
        """Those of a tile that one block fetches."""
        return self.tile_n // self.multicast.along_m

    def _most_narrowed_rows(self, problem: Problem) -> int:
        return mainloop_of(problem).most_narrowed_tiles * self.tile_m

    def _usual_width(self, problem: Problem) -> int:
        if 0 < self._most_narrowed_rows(problem) < _mean_group_rows(problem):
            return self.mma_n
        rows = problem.m / max(token_tiles(problem, self.tile_m), 1)
        return min((each for each in self.mma_widths(problem) if each >= rows), default=self.mma_n)

    def _token_maps(self, problem: Problem) -> tuple[TensorMap | None, TensorMap | None]:
        if copies_tokens(problem):
            return None, None
        along_m, along_n = self.multicast
        rows = Axis(None, self.tile_m // along_n)
        whole = _slab_map("a", problem.a_dtype.bits // 8, problem.k, (rows,))
        if problem.groups:
            return whole, None
        most_rows, widths = self.tile_m * along_m, self.mma_widths(problem)
        tiles = RowTiles(most_rows, -widths.step if len(widths) > 1 else most_rows)
        last = replace(whole, axes=(rows._replace(last_of=tiles),))
        return replace(whole, least_m=rows.box + 1), last

    def _weight_map(self, problem: Problem) -> TensorMap | None:
        if self.copies_weights(problem) or not mainloop_of(problem).reads_rows:
            return None
        return _slab_map("b", self.weight_bits // 8, problem.k, self._weight_axes(problem))

    def _weight_axes(self, problem: Problem) -> tuple[Axis, ...]:
        """As `BoxSource` in `cuda/hopper/sources.cuh` addresses them."""
        groups = (Axis(problem.groups, 1, stride_rows=None),) if problem.groups else ()
        if not concatenated(problem):
            return Axis(problem.n, self._weight_share_rows), *groups
        run = GATE_INTERLEAVE
        gate_or_up = Axis(2, 2, stride_rows=problem.out_n)
        runs = Axis(problem.out_n // run, self._weight_share_rows // (2 * run), stride_rows=run)
        return Axis(run, run), gate_or_up, runs, *groups

    def _token_bytes(self, problem: Problem) -> int:
        return self.tile_m * self.tile_k * problem.a_dtype.bits // 8

    def _weight_bytes(self, problem: Problem) -> int:
        return mainloop_of(problem).weight_bytes(problem, self.tile_n, self.tile_k)


def _slab_map(
    operand: Literal["a", "b"], element_bytes: int, k: int, axes: tuple[Axis, ...]
) -> TensorMap:
    box_columns = _SLAB_ROW_BYTES // element_bytes
    return TensorMap(operand, element_bytes, k, box_columns, axes, _SLAB_ROW_BYTES)


def copies_tokens(problem: Problem) -> bool:
    """Whether threads must fetch the tokens, since TMA cannot."""
    return problem.a_striding in (Striding.INDEXED, Striding.TABLE)


def _mean_group_rows(problem: Problem) -> float:
    return problem.m / max(problem.groups, 1)
