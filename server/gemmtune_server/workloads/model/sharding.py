"""What each GPU holds of a projection."""

import math
from dataclasses import replace
from typing import NamedTuple

from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_kernels.values.layout import FP8_BLOCK
from gemmtune_kernels.values.rounding import round_up
from gemmtune_server.workloads.model.projection import Part, Projection, Role, Split
from gemmtune_server.workloads.workload import Options, WorkloadError

VOCABULARY_PADDING = 64


class Cut(NamedTuple):
    """A rank's stretch of one dimension."""

    start: int
    stop: int
    whole: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def out_to_blocks(self) -> "Cut":
        """As `Fp8Weight.shard` pads it."""
        stop = min(round_up(self.stop, FP8_BLOCK), self.whole)
        return Cut(self.start - self.start % FP8_BLOCK, stop, self.whole)

    def padded_to(self, multiple: int) -> "Cut":
        """Where each rank takes a multiple, and zeros fill what the last one lacks."""
        rank, size = self.start // self.size, round_up(self.size, multiple)
        return Cut(rank * size, (rank + 1) * size, self.whole)


class Shard(NamedTuple):
    rows: tuple[Cut, ...]
    """One for each part."""
    columns: Cut
    batch: int
    experts: int

    def out_to_blocks(self) -> "Shard":
        rows = tuple(cut.out_to_blocks() for cut in self.rows)
        return self._replace(rows=rows, columns=self.columns.out_to_blocks())

    def padded_to(self, multiple: int) -> "Shard":
        rows = tuple(cut.padded_to(multiple) for cut in self.rows)
        return self._replace(rows=rows, columns=self.columns.padded_to(multiple))


def shards(projection: Projection, options: Options) -> list[Shard]:
    """The first rank's comes first."""
    ways, experts, batch = options.tensor_parallel, projection.experts, projection.batch
    if experts:
        ep = options.expert_parallel
        experts = _divided(experts, ep, "the experts", "--ep")
        # The GPUs that share out the experts do not also split each of them.
        ways = 1 if ep % ways == 0 else _divided(ways, ep, "--tp", "--ep")
    if ways > 1 and projection.split is Split.UNKNOWN:
        raise InvalidProblem("it is not known how --tp divides it")
    if projection.role is Role.HEAD and ways > 1:
        projection = with_padded_vocabulary(projection, ways)
    if projection.split is Split.NOTHING:
        ways = 1
    elif batch > 1:
        batch, ways = _divided(batch, ways, f"the groups of {projection.name}"), 1

    row_ways, column_ways = (ways, 1) if projection.split is Split.OUTPUTS else (1, ways)
    k = projection.k
    depth = _divided(k, column_ways, f"the inputs of {projection.name}")
    return [
        Shard(
            tuple(_rows(part, row_ways, rank % row_ways) for part in projection.parts),
            Cut(rank % column_ways * depth, (rank % column_ways + 1) * depth, k),
            batch,
            experts,
        )
        for rank in range(ways)
    ]


def with_padded_vocabulary(head: Projection, ways: int) -> Projection:
    n = round_up(head.n, math.lcm(VOCABULARY_PADDING, ways))
    return replace(head, parts=(replace(head.parts[0], n=n),))


def _rows(part: Part, ways: int, rank: int) -> Cut:
    if part.is_kv and ways % part.heads == 0:
        rank, ways = rank * part.heads // ways, part.heads
    _divided(part.heads, ways, f"the heads of {part.name}")
    height = _divided(part.n, ways, f"the outputs of {part.name}")
    return Cut(rank * height, (rank + 1) * height, part.n)


def _divided(size: int, ways: int, name: str, option: str = "--tp") -> int:
    if size % ways:
        raise WorkloadError(f"{option} cannot split {name} ({size}) {ways} ways")
    return size // ways
