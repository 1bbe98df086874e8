"""Experts' weights that lie apart in memory."""

import math
from collections.abc import Hashable, Iterable
from typing import Any, Self

from gemmtune_kernels.dispatch.arguments import Array, as_weight
from gemmtune_kernels.dispatch.memory_checks import address_of, span_of
from gemmtune_kernels.formats.biases import stacked_bias
from gemmtune_kernels.formats.weight import ActivationScheme, Weight
from gemmtune_kernels.runtime import driver
from gemmtune_kernels.runtime.arrays import ArrayView, framework_of, view_of
from gemmtune_kernels.values.arguments import NO_SCALES, ScaleParam, StridedPtr
from gemmtune_kernels.values.dtypes import HALF_ELEMENTS, Element
from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_kernels.values.layout import GateUp, alignment_class


class PointerTable(Weight):
    """What a launch reads of a `WeightTable`."""

    def __init__(
        self, first: Weight, alignment_bytes: int, data: Array, scales: Array, input_scale: Array
    ) -> None:
        self.first = first
        """Expert 0, which the others are like."""
        self.alignment_bytes = alignment_bytes
        """Of the worst row."""
        self.data = data
        """uint8 [experts, 16]: a `StridedPtr` for each."""
        self.scales = scales
        """Stacked, since kernels find an expert's by a stride. None if they are not apart."""
        self.input_scale = input_scale
        self.gate_up, self.padding = first.gate_up, first.padding

    def view(self) -> ArrayView:
        """Its address is the table's, and it has no strides of its own."""
        matrix, table = self.first.view(), view_of(self.data)
        shape = (table.shape[0], *matrix.shape)
        return matrix._replace(address=table.address, shape=shape, strides=(0, 0, 1))

    def problem_fields(self) -> dict[str, Any]:
        return self.first.problem_fields()

    def as_gate_up(self, layout: GateUp) -> Self:
        raise InvalidProblem(f"a table's matrices are never repacked, so they cannot be {layout}")

    @property
    def activation_scheme(self) -> ActivationScheme | None:
        return self.first.activation_scheme

    def arrays(self) -> list[Array]:
        return [array for array in (self.data, self.scales, self.input_scale) if array is not None]

    def traits(self) -> Hashable:
        data = self.first.data
        return (self.first.traits(), data.shape, data.dtype, self.alignment_bytes)

    def scale_param(self) -> ScaleParam:
        if self.scales is None:
            return NO_SCALES
        address, shape, *_ = view_of(self.scales)
        return self.first.scale_param()._replace(address=address, group_stride=math.prod(shape[1:]))


class WeightTable(PointerTable):
    """A pointer and a stride for each expert's [n, k] matrix, for `Client.grouped_linear`.

    The matrices, dense or quantised, are kept alive and not copied; their `scales` arrays are.
    Making a table synchronises the current stream.
    """

    def __init__(self, matrices: Iterable[Array | Weight]) -> None:
        self.matrices = weights = [as_weight(matrix).aliased() for matrix in matrices]
        _require_alike(weights)
        first, entries = weights[0], [_entry(*numbered) for numbered in enumerate(weights)]
        framework, view = framework_of(first.data), first.view()

        data = framework.empty((len(entries), len(entries[0].pack())), "uint8", view.ordinal)

        def stacked(name: str) -> Array | None:
            arrays = [getattr(weight, name, None) for weight in weights]
            return None if arrays[0] is None else framework.module.stack(arrays)

        bits = Element(view.dtype).bits
        alignment_bytes = alignment_class(*(at | stride * bits // 8 for at, stride in entries))
        input_scales = stacked("input_scale")  # Tokens are quantised once, for all experts.
        input_scale = None if input_scales is None else input_scales.max().reshape(1)
        super().__init__(first, alignment_bytes, data, stacked("scales"), input_scale)
        self.bias = stacked_bias([weight.bias for weight in weights])
        self._spans = [span_of(weight.data) for weight in weights]

        contents = b"".join(entry.pack() for entry in entries)  # Last, since it waits for the rest.
        _upload(framework.address(data), contents, view.ordinal, framework.stream(view.ordinal))

    def arrays_near(self, out: Array) -> list[Array]:
        out_start, out_stop = span_of(out)
        return self.arrays() + [
            matrix.data
            for matrix, (start, stop) in zip(self.matrices, self._spans, strict=True)
            if start < out_stop and out_start < stop
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        """A deep copy, or one that is unpickled, must point to its own matrices."""
        return type(self), (self.matrices,), {"bias": self.bias}

    def __copy__(self) -> Self:
        """It shares the matrices, so the entries hold and nothing need wait for the GPU."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


def _require_alike(weights: list[Weight]) -> None:
    if not weights:
        raise InvalidProblem("a weight table needs at least one matrix")
    views = [weight.view() for weight in weights]
    _, shape, _, dtype, _ = views[0]
    if len(shape) != 2 or not (dtype in HALF_ELEMENTS or weights[0].problem_fields()):
        raise InvalidProblem(
            f"expert 0 must be bf16, fp16 or quantised [n, k], not {dtype} {list(shape)}"
        )
    if any(weight.column_order is not None for weight in weights):
        raise InvalidProblem("experts in activation order cannot be in a table: stack them")
    forms = [
        (view.shape, view.dtype, view.ordinal, weight.traits())
        for view, weight in zip(views, weights, strict=True)
    ]
    for expert, form in enumerate(forms):
        if form != forms[0]:
            raise InvalidProblem(f"expert {expert} differs from expert 0 in shape, type or GPU")


def _entry(expert: int, weight: Weight) -> StridedPtr:
    view = weight.view()
    (n, k), (row_stride, column_stride) = view.shape, view.strides
    if (k > 1 and column_stride != 1) or (n > 1 and row_stride < k):
        raise InvalidProblem(f"expert {expert} must have contiguous rows, not {list(view.strides)}")
    stride = max(row_stride if n > 1 else k + weight.padding, 1)
    return StridedPtr(address_of(f"expert {expert}", weight.data), stride)


def _upload(address: int, contents: bytes, ordinal: int, stream: int) -> None:
    with driver.primary_context(ordinal).entered():
        driver.call("cuMemcpyHtoDAsync", address, contents, len(contents), stream)
        driver.call("cuStreamSynchronize", stream)
