"""A launch plan: all that a launcher in any language needs to run one kernel, as data.

A plan holds for every m at which its spec is feasible. Each GEMM kernel takes the plan's tensor
maps, in order, and then one `GemmArgs` (see `arguments.py`).
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gemmtune_kernels.values.rounding import ceil_div, round_up

COUNTER_BYTES = 1 << 16
"""A split's workspace begins with its counters. A kernel relies on nothing that it finds there."""


@dataclass(frozen=True, slots=True)
class KernelSource:
    """One compilation. Definitions are integers, so no outside text can reach the compiler."""

    file: str
    """Relative to the `cuda` folder."""
    symbol: str
    defines: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True, slots=True)
class Grid:
    """How the number of blocks, all along x, follows from m."""

    tile_m: int
    blocks_per_token_tile: int
    groups: int = 0
    max_blocks: int = 2**31 - 1
    """Persistent kernels stop at what the device can hold."""

    def token_tiles(self, m: int) -> int:
        """With groups, the most that any routing of m rows can need."""
        ragged_groups = max(min(self.groups, m), 1)
        return (m + ragged_groups * (self.tile_m - 1)) // self.tile_m

    def blocks(self, m: int) -> int:
        return min(self.token_tiles(m) * self.blocks_per_token_tile, self.max_blocks)


class RowTiles(NamedTuple):
    """How m rows are shared among tiles, as in `cuda/scheduler.cuh`."""

    most_rows: int
    row_step: int
    """Each tile but the last has the least multiple of this that will do."""

    def rows_of_last(self, m: int) -> int:
        tiles = ceil_div(m, self.most_rows)
        return m - (tiles - 1) * round_up(ceil_div(m, tiles), self.row_step)


class Axis(NamedTuple):
    """One of a tensor map's outer dimensions."""

    extent: int | None
    """None stands for m."""
    box: int
    stride_rows: int | None = 1
    """In rows of the operand. None steps from one group of stacked weights to the next."""
    last_of: RowTiles | None = None
    """If given, the box is only as long as the last one of these tiles needs."""

    def box_at(self, m: int) -> int:
        return (self.last_of.rows_of_last(m) - 1) % self.box + 1 if self.last_of else self.box


@dataclass(frozen=True, slots=True)
class TensorMap:
    """A tiled TMA map. Its address and row stride are the operand's.

    Maps are untyped (unsigned integers of `element_bytes`), fill with zeros, do not interleave,
    and promote to L2 in 128 bytes.
    """

    operand: Literal["a", "b", "d"]
    element_bytes: int
    columns: int
    box_columns: int
    axes: tuple[Axis, ...]
    """Up to four, innermost first."""
    swizzle_bytes: int
    least_m: int = 1
    """With fewer rows the kernel never reads the map."""


@dataclass(frozen=True, slots=True, kw_only=True)
class LaunchPlan:
    source: KernelSource
    grid: Grid
    threads: int
    shared_bytes: int
    cluster: int = 1
    tensor_maps: tuple[TensorMap | None, ...] = ()
    """None is a parameter that this variant never reads: any 128 bytes will do."""
    n: int
    k: int
    split_k: int = 1
    swizzle: int = 0
    stages: int = 0
    can_sort: bool = False
    """Whether the kernel can find its tiles straight from a router's choices."""
