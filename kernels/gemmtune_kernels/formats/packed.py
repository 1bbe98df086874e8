"""What the formats that are packed in blobs have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Self

from gemmtune_kernels.formats.biases import interleaved_bias, sharded_bias
from gemmtune_kernels.formats.blobs import BLOB_DEPTH, BLOB_ROWS
from gemmtune_kernels.formats.format import Decode, Format, WeightDesc
from gemmtune_kernels.formats.matrices import (
    Array,
    interleaved,
    require_array,
    type_name,
    zero_padded,
)
from gemmtune_kernels.formats.weight import QuantisedWeight, Span, checked_gate_up, checked_spans
from gemmtune_kernels.formats.workbench import Workbench, workbench
from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_kernels.values.layout import GATE_INTERLEAVE, GateUp
from gemmtune_kernels.values.rounding import ceil_div, round_up

RANDOM_SHAPE = (BLOB_ROWS, 127 * BLOB_DEPTH)
"""Random weights repeat after a prime number of blobs, so that their rows still differ."""


class PackedFormat(Format, ABC):
    quantised = True
    packed = True

    def objections(self, weight: WeightDesc) -> Iterator[str]:
        if weight.gate_up is GateUp.CONCATENATED:
            yield "packing interleaves gate and up, so the problem is never concatenated"

    def matrix_bytes(self, weight: WeightDesc) -> int:
        blobs = ceil_div(weight.n, BLOB_ROWS) * ceil_div(weight.k, BLOB_DEPTH)
        return blobs * self.blob_bytes(weight)

    def exact_values(self, weight: WeightDesc, data: Array, rows: slice, decode: Decode) -> Array:
        first, end = rows.start // BLOB_ROWS, ceil_div(rows.stop, BLOB_ROWS)
        slab_bytes = ceil_div(weight.k, BLOB_DEPTH) * self.blob_bytes(weight)
        shape = ((end - first) * BLOB_ROWS, round_up(weight.k, BLOB_DEPTH))
        values = self.slab_values(
            weight, data[first * slab_bytes : end * slab_bytes], shape, decode
        )
        top = first * BLOB_ROWS
        return values.reshape(shape)[rows.start - top : rows.stop - top, : weight.k]

    @abstractmethod
    def blob_bytes(self, weight: WeightDesc) -> int: ...

    @abstractmethod
    def stored_group_size(self, weight: WeightDesc) -> int:
        """The k that share a scale within a blob."""

    @abstractmethod
    def slab_values(
        self, weight: WeightDesc, data: Array, shape: tuple[int, int], decode: Decode
    ) -> Array:
        """`exact_values` for whole slabs of blobs, padding included."""


class PackedWeight(QuantisedWeight):
    """To be cut or joined, it is unpacked into its codes and the matrices of their parameters."""

    @abstractmethod
    def _unpacked(self, bench: Workbench) -> Sequence[Array]:
        """Each has a row for each of the weight's."""

    @abstractmethod
    def _repacked(self, bench: Workbench, parts: Sequence[Array]) -> Self:
        """A weight of this kind from such parts, with no bias, and not gated."""

    @abstractmethod
    def _columns(self, bench: Workbench, parts: Sequence[Array], span: Span) -> Self:
        """`_repacked`, with only these columns."""

    def as_gate_up(self, layout: GateUp) -> Self:
        if checked_gate_up(layout, self.gate_up, self.n) is GateUp.INTERLEAVED:
            return super().as_gate_up(layout)
        gate, up = self.shard(rows=(0, self.n // 2)), self.shard(rows=(self.n // 2, self.n))
        return gate.interleaved_with(up)

    def shard(self, *, rows: Span | None = None, columns: Span | None = None) -> Self:
        rows, columns = checked_spans(rows, columns, self.n, self.k, self.gate_up)
        with workbench(self.data) as bench:
            parts = [part[..., slice(*rows), :] for part in self._unpacked(bench)]
            shard = self._columns(bench, parts, columns)
        bias = sharded_bias(self.bias, slice(*rows), columns[0], shard.n)
        return shard._replace(gate_up=self.gate_up, bias=bias)

    def interleaved_with(self, up: Self) -> Self:
        with workbench(self.data) as bench:
            pairs = zip(self._unpacked(bench), up._unpacked(bench), strict=True)
            both = self._repacked(bench, [interleaved(*pair, GATE_INTERLEAVE) for pair in pairs])
        return both._replace(gate_up=GateUp.INTERLEAVED, bias=interleaved_bias(self.bias, up.bias))

    def _settle(self, weight: WeightDesc) -> None:
        """Check the fields that all such weights have, and count the experts."""
        if self.gate_up is not None:
            vars(self)["gate_up"] = checked_gate_up(self.gate_up, None, self.n)
        if self.gate_up is GateUp.CONCATENATED:
            raise InvalidProblem("packed gate and up are interleaved: as_gate_up repacks them")
        require_array("a packed weight", self.data)
        size, shape = self.format.matrix_bytes(weight), tuple(self.data.shape)
        if type_name(self.data) != "uint8" or len(shape) not in (1, 2) or shape[-1] != size:
            groups = f" in groups of {weight.group_size}" if weight.group_size else ""
            raise InvalidProblem(
                f"a packed {self.n}×{self.k} weight{groups} is uint8 "
                f"[{size}] or [experts, {size}], not {type_name(self.data)} {list(shape)}"
            )
        vars(self)["groups"] = shape[0] if len(shape) == 2 else 0


def in_groups(matrix: Array, group_size: int) -> Array:
    """[..., groups, group_size], with zeros to fill the last group."""
    *outer, n, k = matrix.shape
    return zero_padded(matrix, n, round_up(k, group_size)).reshape(*outer, n, -1, group_size)


def ungrouped(groups: Array, k: int) -> Array:
    return groups.reshape(*groups.shape[:-2], -1)[..., :k]


def cuts_a_group(span: Span, group_size: int, k: int) -> bool:
    start, stop = span
    return bool(start % group_size or (stop % group_size and stop < k))


def groups_of(span: Span, group_size: int) -> slice:
    start, stop = span
    return slice(start // group_size, ceil_div(stop, group_size))


def take_codes(bench: Workbench, name: str, array: Any, largest: int) -> Array:
    require_array(name, array)
    if "int" not in type_name(array):
        raise InvalidProblem(f"{name} must be integers, not {type_name(array)}")
    codes = bench.take(array)
    lowest, highest = int(codes.min()), int(codes.max())
    if lowest < 0 or highest > largest:
        raise InvalidProblem(f"{name} must run from 0 to {largest}, not from {lowest} to {highest}")
    return codes.astype("uint8", copy=False)
