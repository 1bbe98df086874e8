"""Weights, as a launch sees them, and what the quantised ones have in common."""

import copy
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from gemmtune_kernels.formats.archive import Archive, read_archive, write_archive
from gemmtune_kernels.formats.biases import stacked_bias
from gemmtune_kernels.formats.format import Format
from gemmtune_kernels.formats.matrices import require_weight_shape
from gemmtune_kernels.formats.workbench import Workbench, workbench
from gemmtune_kernels.runtime.arrays import ArrayView, framework_of, view_of
from gemmtune_kernels.values.arguments import NO_SCALES, MatrixParam, ScaleParam
from gemmtune_kernels.values.dtypes import HALF_ELEMENTS, Element
from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_kernels.values.layout import (
    GATE_INTERLEAVE,
    MAX_ALIGNMENT_BYTES,
    GateUp,
    Scaling,
    parse_choice,
)

_Choice = TypeVar("_Choice")

Span = tuple[int, int]
"""The start and stop of a slice."""

GATE_UP_CODES = (None, GateUp.INTERLEAVED, GateUp.CONCATENATED)
"""In the order that saved headers use."""


class ActivationScheme(NamedTuple):
    """How 16-bit tokens are quantised before they meet a weight."""

    element: Element
    scaling: Scaling
    """How their scales lie, which is also the `scaling` of the problem that is launched."""
    static: bool = False
    """Whether every scale is the weight's `input_scale`, rather than taken from the tokens."""
    power_of_two: bool = False
    """Whether scales are rounded up to a power of two."""


class Weight(ABC):
    """All that a layer needs to know of its weight."""

    data: Any
    gate_up: GateUp | None
    """None unless it holds a gate and an up projection."""
    input_scale: Any = None
    """fp32 [1], for a static `activation_scheme`."""
    column_order: Any = None
    """int32 [k] or [experts, k]: the value of a token that each column meets, if not its own."""
    bias: Any = None
    """[n] or [experts, n], from the checkpoint. A layer adds it unless it is given another."""
    padding: int = 0
    """The zeros that follow each row's k values in `data`."""

    def with_bias(self, bias: Any) -> Self:
        """The same arrays with this bias, or for None without one."""
        weight = copy.copy(self)
        vars(weight)["bias"] = bias
        return weight

    @abstractmethod
    def view(self) -> ArrayView:
        """As an array [n, k] or [experts, n, k] of its elements."""

    @abstractmethod
    def problem_fields(self) -> dict[str, Any]:
        """The arguments of `Problem` that the weight decides, with tokens that stay 16-bit."""

    @abstractmethod
    def as_gate_up(self, layout: GateUp) -> Self:
        """This matrix, whose rows hold gate and up in that order, as a gated layer's weight.

        It shares its arrays unless its kernels need another order, which `gate_up` then names.
        """

    @property
    def activation_scheme(self) -> ActivationScheme | None:
        """None where tokens are multiplied as they are."""
        return None

    def arrays(self) -> list[Any]:
        return [self.data]

    def arrays_near(self, out: Any) -> list[Any]:
        """All that a launch reads and `out` may overlap, also through pointers."""
        return self.arrays()

    def aliased(self) -> Self:
        """One that keeps this memory, even if a module that is moved gives its parameters other."""
        return self

    def padded(self) -> Self:
        """One whose rows are as long as its fastest kernels need. Only ragged rows are copied."""
        return self

    def traits(self) -> Hashable:
        """All that decides its launches, but for its arrays."""
        return self.gate_up

    def scale_param(self) -> ScaleParam:
        return NO_SCALES


class QuantisedWeight(Weight):
    """A layer's weight [n, k], or its experts' [groups, n, k], as every kernel reads it.

    The arrays are CuPy's or PyTorch's. Those on the host can be converted and saved, but not
    launched. Each helper returns arrays of the kind, and on the device, that it was given.
    """

    format: ClassVar[Format]
    format_code: ClassVar[int]
    current_version: ClassVar[int]
    """These two begin the `header`."""
    header_lengths: ClassVar[tuple[int, ...]]
    array_names: ClassVar[tuple[str, ...]]
    """In the order of `state`, which leaves out those that a weight lacks."""

    n: int
    k: int
    groups: int
    """Experts, or zero for a single matrix."""

    @classmethod
    @abstractmethod
    def quantise(cls, matrix: Any) -> Self:
        """Round a float matrix [n, k] or [experts, n, k]."""

    @abstractmethod
    def dequantise(self) -> Any:
        """The matrix that the weight stands for, in fp32."""

    @abstractmethod
    def shard(self, *, rows: Span | None = None, columns: Span | None = None) -> Self:
        """One rank's part under tensor parallelism."""

    @abstractmethod
    def interleaved_with(self, up: Self) -> Self:
        """See `interleave_gate_up`, which checks that the two match."""

    @abstractmethod
    def header(self) -> tuple[int, ...]:
        """With `state`, all that `restore` needs.

        Work out an enum's code when the weight is made. `torch.compile` traces this method, and
        can miss that a graph depends on an enum, and so reuse it for a weight with another.
        """

    @classmethod
    @abstractmethod
    def _from_header(cls, header: Sequence[int], **arrays: Any) -> Self: ...

    @property
    def token_elements(self) -> tuple[Element, ...]:
        """The 16-bit types that its tokens may have."""
        if packed_for := self.problem_fields().get("a_dtype"):
            return (packed_for,)
        return tuple(each for each in HALF_ELEMENTS if each in self.format.activations)

    def view(self) -> ArrayView:
        axes, (address, stride, *_) = 3 if self.groups else 2, self.matrix_param()
        shape, strides = (self.groups, self.n, self.k), (self.n * stride, stride, 1)
        ordinal = view_of(self.data).ordinal
        return ArrayView(address, shape[-axes:], strides[-axes:], self.format.element, ordinal)

    def arrays(self) -> list[Any]:
        return self._arrays

    def aliased(self) -> Self:
        arrays = {name: framework_of(array).alias(array) for name, array in self.state().items()}
        return self._replace(**arrays).with_bias(self.bias)

    def traits(self) -> Hashable:
        return self._header

    # `Client.linear` asks for both on every call.
    @cached_property
    def _arrays(self) -> list[Any]:
        return list(self.state().values())

    @cached_property
    def _header(self) -> tuple[int, ...]:
        return self.header()

    def as_gate_up(self, layout: GateUp) -> Self:
        layout = checked_gate_up(layout, self.gate_up, self.n)
        return self if layout is self.gate_up else self._replace(gate_up=layout)

    def matrix_param(self) -> MatrixParam:
        return MatrixParam(packed_address("a weight's data", self.data), self.k + self.padding)

    def state(self) -> dict[str, Any]:
        arrays = {name: getattr(self, name) for name in self.array_names}
        return {name: array for name, array in arrays.items() if array is not None}

    @staticmethod
    def restore(header: Sequence[int], state: Mapping[str, Any]) -> "QuantisedWeight":
        """Rebuild a weight round these arrays, which are neither copied nor read."""
        from gemmtune_kernels.formats import all_formats  # Every format imports this module.

        kinds = {each.weight_type for each in all_formats()}
        claims = [
            kind for kind in kinds if kind and len(header) > 1 and kind.format_code == header[0]
        ]
        if len(claims) > 1:
            names = " and ".join(sorted(kind.format.name for kind in claims))
            raise InvalidProblem(f"the formats {names} both claim the header code {header[0]}")
        for kind in claims:
            require_layout_version(header[1], kind.current_version)
            if len(header) in kind.header_lengths:
                arrays = {name: state.get(name) for name in kind.array_names}
                return kind._from_header(header, **arrays)
        raise InvalidProblem(
            f"no weight has header {list(header)} and arrays {sorted(state)}, "
            "in any format that is installed"
        )

    @classmethod
    def stack(cls, experts: Sequence[Self]) -> Self:
        """Single matrices of one size and format, as the experts of one weight.

        Experts share their tokens, so the largest `input_scale` serves them all.
        """
        if not experts or any(getattr(expert, "groups", 0) for expert in experts):
            raise InvalidProblem("stack takes one or more weights, each a single matrix")
        experts = [each.padded() if isinstance(each, Weight) else each for each in experts]
        first = experts[0]
        if not isinstance(first, QuantisedWeight):
            raise InvalidProblem(f"stack takes quantised weights, not {type(first).__name__}")
        for expert in experts:
            first.require_like(expert, "experts")
        with workbench(first.data) as bench:
            arrays = {
                name: largest_input_scale(bench, experts)
                if name == "input_scale"
                else bench.give(bench.xp.stack([bench.take(getattr(e, name)) for e in experts]))
                for name in first.state()
            }
        return first._replace(**arrays).with_bias(stacked_bias([e.bias for e in experts]))

    def require_like(self, other: object, both: str) -> None:
        if not isinstance(other, QuantisedWeight) or str(other) != str(self):
            found = other if isinstance(other, QuantisedWeight) else type(other).__name__
            raise InvalidProblem(f"{both} must be alike, not {self} and {found}")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a NumPy archive. An older file of that name survives a failure."""
        write_archive(path, Archive(self.header(), self.state(), self.bias))

    @staticmethod
    def load(path: str | os.PathLike[str], like: Any = None) -> "QuantisedWeight":
        """Read what `save` wrote, into arrays like `like`, or else CuPy's on the current GPU."""
        archive = read_archive(path, like)
        weight = QuantisedWeight.restore(archive.header, archive.state).with_bias(archive.bias)
        if weight.input_scale is not None:
            checked_input_scale(weight.input_scale, weight.data)
        return weight.padded()

    def __str__(self) -> str:
        fields = self._description().items()
        return "<" + " ".join(f"{name}={value}" for name, value in fields if value) + ">"

    @classmethod
    def _quantise_each(cls, matrix: Any, rounded: Callable[[Any], Self]) -> Self:
        """Round one matrix at a time, since fp32 copies of all the experts might not fit."""
        if isinstance(matrix, Weight) and not isinstance(matrix, QuantisedWeight):
            weight = cls._quantise_each(matrix.data, rounded).with_bias(matrix.bias)
            return weight.as_gate_up(matrix.gate_up) if matrix.gate_up else weight
        require_weight_shape("the matrix", matrix)
        return cls.stack(list(map(rounded, matrix))) if len(matrix.shape) == 3 else rounded(matrix)

    def _description(self) -> dict[str, Any]:
        """All in which two weights must agree to be joined."""
        return self.problem_fields() | {"gate_up": self.gate_up}

    def _replace(self, **fields: Any) -> Self:
        changed: Self = replace(self, **fields)  # type: ignore[type-var]
        return changed


def checked_spans(
    rows: Span | None, columns: Span | None, n: int, k: int, gate_up: GateUp | None
) -> tuple[Span, Span]:
    """A shard's rows and columns. Where either is None, it has them all."""
    if gate_up and rows:
        raise InvalidProblem(
            f"the rows of this weight hold gate and up, {gate_up}: "
            "shard the two apart, before interleaving or joining them"
        )
    spans = (rows or (0, n), columns or (0, k))
    for (start, stop), extent in zip(spans, (n, k), strict=True):
        if not 0 <= start < stop <= extent:
            raise InvalidProblem(f"the shard {start}:{stop} is not a part of 0:{extent}")
    return spans


def checked_gate_up(layout: object, named: GateUp | None, n: int) -> GateUp:
    """The layout, if a weight of n rows that names `named` can be said to have it."""
    layout = parse_choice("gate_up", layout, GateUp)
    if named not in (None, layout):
        raise InvalidProblem(f"the weight holds gate and up {named}, so they are not {layout}")
    if n % (2 * GATE_INTERLEAVE):
        raise InvalidProblem(
            f"{n} rows do not divide into gate and up, of a multiple of {GATE_INTERLEAVE} rows each"
        )
    return layout


def checked_input_scale(scale: Any, like: Any) -> Any:
    """One number, bare or in a float array, as fp32 [1] where `like` lies. It waits for the GPU."""
    with workbench(like) as bench:
        if isinstance(scale, Real):
            values = bench.xp.asarray([scale], "float32")
        else:
            values = bench.take_floats("input_scale", scale).reshape(-1)
        if values.size != 1:
            raise InvalidProblem(f"input_scale must be one number, not {values.size}")
        if not 0 < (value := values.item()) < math.inf:
            raise InvalidProblem(f"input_scale must be positive and finite, not {value}")
        return bench.give(values)


def largest_input_scale(bench: Workbench, parts: Sequence[Weight]) -> Any:
    """The one scale under which no part's tokens saturate."""
    if parts[0].input_scale is None:
        return None
    return bench.give(bench.xp.stack([bench.take(part.input_scale) for part in parts]).max(axis=0))


def packed_address(name: str, array: Any, alignment_bytes: int = MAX_ALIGNMENT_BYTES) -> int:
    address = framework_of(array).packed_address(array)
    if address is None or address % alignment_bytes:
        raise InvalidProblem(f"{name} must be contiguous and aligned to {alignment_bytes} bytes")
    return address


def header_choice(name: str, code: int, choices: Sequence[_Choice]) -> _Choice:
    if not 0 <= code < len(choices):
        raise InvalidProblem(f"the weight's header names no {name} that this release knows")
    return choices[code]


def require_layout_version(found: int, supported: int) -> None:
    if found != supported:
        raise InvalidProblem(
            f"the weight was packed in layout version {found}, but this release reads version "
            f"{supported}: pack it again from the checkpoint"
        )
