"""Weights that are not quantised."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from gemmtune_kernels.formats.biases import sharded_bias, stacked_bias
from gemmtune_kernels.formats.format import Format, WeightDesc
from gemmtune_kernels.formats.matrices import require_array, require_weight_shape, type_name
from gemmtune_kernels.formats.weight import (
    GATE_UP_CODES,
    Span,
    Weight,
    checked_gate_up,
    checked_spans,
)
from gemmtune_kernels.formats.workbench import workbench
from gemmtune_kernels.runtime.arrays import ArrayView, framework_of, view_of
from gemmtune_kernels.values.dtypes import SPELLINGS, TF32_SPELLINGS, Element
from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_kernels.values.layout import GateUp, parse_choice

_TF32_ULP = 2.0**-10


class Dense(Format):
    layout = "plain"

    def __init__(self, element: Element) -> None:
        self.name, self.spellings = element.value, SPELLINGS[element]
        self.element, self.activations = element, (element,)


class Tf32(Format):
    """fp32 matrices, whose products may be taken with ten bits of each mantissa."""

    name = "tf32"
    spellings = TF32_SPELLINGS
    element = Element.FP32
    activations = (Element.FP32,)
    layout = "plain"
    rounds_to_tf32 = True

    def product_tolerance(self, weight: WeightDesc) -> float:
        return 10 * _TF32_ULP  # Both operands may be truncated.


BF16, FP16, FP32, TF32 = Dense(Element.BF16), Dense(Element.FP16), Dense(Element.FP32), Tf32()


@dataclass(frozen=True, eq=False)
class DenseWeight(Weight):
    """An array [n, k] or [experts, n, k], and the order of its rows if it holds gate and up."""

    data: Any = field(repr=False)
    gate_up: GateUp | None = None
    bias: Any = field(default=None, repr=False, kw_only=True)
    gate_up_code: int = field(init=False, repr=False)
    """For `torch.compile`, which can miss that a graph depends on an enum."""

    def __post_init__(self) -> None:
        require_array("a weight", self.data)
        if self.gate_up is not None:
            vars(self)["gate_up"] = parse_choice("gate_up", self.gate_up, GateUp)
        vars(self)["gate_up_code"] = GATE_UP_CODES.index(self.gate_up)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @classmethod
    def stack(cls, experts: Sequence[Self]) -> Self:
        """Single matrices of one size, type and layout, as the experts of one weight."""
        if not experts or not all(isinstance(e, cls) and len(e.shape) == 2 for e in experts):
            raise InvalidProblem("stack takes one or more dense weights, each a single matrix")
        first = experts[0]
        for expert in experts:
            if str(expert) != str(first):
                raise InvalidProblem(f"experts must be alike, not {first} and {expert}")
        with workbench(first.data) as bench:
            stacked = bench.xp.stack([bench.take(expert.data) for expert in experts])
            data = bench.give(stacked, first.dtype)
        return replace(first, data=data, bias=stacked_bias([expert.bias for expert in experts]))

    def dequantise(self) -> Any:
        """A copy of the matrix, in fp32."""
        with workbench(self.data) as bench:
            return bench.give(bench.take_as_fp32("the weight", self.data).copy())

    def shard(self, *, rows: Span | None = None, columns: Span | None = None) -> Self:
        """A copy of one rank's part under tensor parallelism."""
        require_weight_shape("a weight", self.data)
        n, k = self.shape[-2:]
        (top, bottom), (left, right) = checked_spans(rows, columns, n, k, self.gate_up)
        with workbench(self.data) as bench:
            data = bench.give(bench.take(self.data)[..., top:bottom, left:right].copy(), self.dtype)
        bias = sharded_bias(self.bias, slice(top, bottom), left, bottom - top)
        return replace(self, data=data, bias=bias)

    def view(self) -> ArrayView:
        return view_of(self.data)

    def aliased(self) -> Self:
        return replace(self, data=framework_of(self.data).alias(self.data))

    def problem_fields(self) -> dict[str, Any]:
        return {}

    def as_gate_up(self, layout: GateUp) -> Self:
        if len(self.shape) not in (2, 3):
            raise InvalidProblem(f"a weight is [n, k] or [experts, n, k], not {list(self.shape)}")
        return replace(self, gate_up=checked_gate_up(layout, self.gate_up, self.shape[-2]))

    def __str__(self) -> str:
        layout = f" gate_up={self.gate_up}" if self.gate_up else ""
        return f"<{type_name(self.data)} {list(self.shape)}{layout}>"
