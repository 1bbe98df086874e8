"""Which elements of a tile each thread of a block moves: the twin of `cuda/thread_map.cuh`."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import product
from typing import NamedTuple, Self

from gemmtune_kernels.values.device import WARP_THREADS
from gemmtune_kernels.values.rounding import ceil_div

_EPILOGUE_ACCESS = 4


class Arrangement(StrEnum):
    """Whether a warp's accesses are neighbours (blocked) or alternate with the others' (raked)."""

    V1 = "v1"
    """Blocked, and ragged along C only where a thread makes one access there."""
    BLOCKED = "blocked"
    RAKED = "raked"
    BLOCKED_C_RAKED_S = "blocked_c_raked_s"


class Pair(NamedTuple):
    """A count or a place along a tile's contiguous dimension, and along its strided one."""

    c: int
    s: int


@dataclass(frozen=True, init=False)
class ThreadMap:
    """Shares a tile among a block's threads, so that each element is accessed exactly once.

    Warps divide the strided dimension first, and then the contiguous one.

    Args:
        dim_c, dim_s: The tile's contiguous and strided extents, in elements.
        access_c: Neighbouring elements that a thread moves at once.
        warp_count: Warps in the block.
        warp_threads_c: A warp's threads along C; by default as many as fit.
        arrangement: `v1`, or one of V2's: `blocked`, `raked`, `blocked_c_raked_s`.

    Raises:
        ValueError: If such a map would miss an element or cover one twice.
    """

    dim_c: int
    dim_s: int
    access_c: int
    warp_count: int
    warp_threads_c: int
    arrangement: Arrangement

    def __init__(
        self,
        dim_c: int,
        dim_s: int,
        access_c: int,
        warp_count: int,
        warp_threads_c: int | None = None,
        *,
        arrangement: str = "v1",
    ) -> None:
        sizes = {
            "dim_c": _positive("dim_c", dim_c),
            "dim_s": _positive("dim_s", dim_s),
            "access_c": _positive("access_c", access_c),
            "warp_count": _positive("warp_count", warp_count),
        }
        if dim_c % access_c:
            raise ValueError(f"access_c = {access_c} does not divide dim_c = {dim_c}")
        if warp_threads_c is None:
            warp_threads_c = min(dim_c // access_c, WARP_THREADS)
        if WARP_THREADS % _positive("warp_threads_c", warp_threads_c):
            raise ValueError(f"warp_threads_c = {warp_threads_c} does not divide a warp's 32")
        if arrangement not in list(Arrangement):
            known = ", ".join(Arrangement)
            raise ValueError(f"unknown arrangement {arrangement!r}: use one of {known}")
        vars(self).update(
            sizes, warp_threads_c=warp_threads_c, arrangement=Arrangement(arrangement)
        )

        if warp_count % self.warps.s:
            raise ValueError(f"{warp_count} warps cannot be laid out {self.warps.s} deep along S")
        if arrangement == Arrangement.V1 and dim_c % self.warp_access.c and self.iterations.c > 1:
            raise ValueError(
                f"v1 needs a warp's access of {self.warp_access.c} to divide dim_c = {dim_c} "
                "where a thread makes several along C: use the blocked arrangement"
            )

    @classmethod
    def epilogue(cls, dim_c: int, dim_s: int, warp_count: int) -> Self:
        """The map by which an epilogue stores: raked, four sums an access."""
        return cls(dim_c, dim_s, _EPILOGUE_ACCESS, warp_count, arrangement=Arrangement.RAKED)

    @property
    def warp_threads(self) -> Pair:
        return Pair(self.warp_threads_c, WARP_THREADS // self.warp_threads_c)

    @property
    def warp_access(self) -> Pair:
        """Elements that one access of a whole warp covers."""
        return Pair(self.warp_threads.c * self.access_c, self.warp_threads.s)

    @property
    def warp_iterations(self) -> Pair:
        """Accesses that one warp alone would need for the tile."""
        access = self.warp_access
        return Pair(ceil_div(self.dim_c, access.c), ceil_div(self.dim_s, access.s))

    @property
    def warps(self) -> Pair:
        along_s = min(self.warp_count, self.warp_iterations.s)
        return Pair(self.warp_count // along_s, along_s)

    @property
    def iterations(self) -> Pair:
        """Accesses that each thread makes."""
        return Pair(*map(ceil_div, self.warp_iterations, self.warps))

    @property
    def footprint(self) -> Pair:
        """Elements that all accesses of one warp cover."""
        return _times(self.warp_access, self.iterations)

    @property
    def delta(self) -> Pair:
        """From one access of a thread to its next."""
        return self._where_raked(_times(self.warp_access, self.warps), otherwise=self.warp_access)

    @property
    def aligned(self) -> tuple[bool, bool]:
        """Whether every access lies inside the tile along C and along S, and needs no check."""
        covered = _times(self.footprint, self.warps)
        return covered.c == self.dim_c, covered.s == self.dim_s

    def get_offset(self, warp: int, lane: int) -> Pair:
        """Where a thread's first access begins."""
        if not (0 <= warp < self.warp_count and 0 <= lane < WARP_THREADS):
            raise ValueError(f"{self.warp_count} warps have no lane {lane} of warp {warp}")
        warp_s, warp_c = divmod(warp, self.warps.c)
        lane_s, lane_c = divmod(lane, self.warp_threads_c)
        pitch = self._where_raked(self.warp_access, otherwise=self.footprint)
        return Pair(warp_c * pitch.c + lane_c * self.access_c, warp_s * pitch.s + lane_s)

    def accesses(self, warp: int, lane: int) -> Iterator[Pair]:
        """Where each of a thread's accesses begins, leaving out those beyond the tile."""
        first, delta, iterations = self.get_offset(warp, lane), self.delta, self.iterations
        for j, i in product(range(iterations.s), range(iterations.c)):
            start = Pair(first.c + i * delta.c, first.s + j * delta.s)
            if start.c < self.dim_c and start.s < self.dim_s:
                yield start

    def _where_raked(self, raked: Pair, *, otherwise: Pair) -> Pair:
        raked_c = self.arrangement is Arrangement.RAKED
        raked_s = raked_c or self.arrangement is Arrangement.BLOCKED_C_RAKED_S
        return Pair(raked.c if raked_c else otherwise.c, raked.s if raked_s else otherwise.s)


def _times(first: Pair, second: Pair) -> Pair:
    return Pair(first.c * second.c, first.s * second.s)


def _positive(name: str, value: int) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be a positive whole number, not {value!r}")
    return value
