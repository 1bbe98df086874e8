"""From the shapes, strides and types of a call to the problem that it means. No data is read."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from gemmtune_kernels.dispatch.arguments import (
    Array,
    Extras,
    Options,
    Parameters,
    as_weight,
    gate_up_layout,
)
from gemmtune_kernels.dispatch.weight_table import PointerTable
from gemmtune_kernels.formats import parse_format, usual_format
from gemmtune_kernels.formats.fp8_activations import Fp8Activations
from gemmtune_kernels.formats.weight import Weight
from gemmtune_kernels.problem.operation import describe
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.runtime.arrays import ArrayView, view_of
from gemmtune_kernels.values.dtypes import Element, parse_element
from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_kernels.values.layout import (
    GATED_ACTIVATIONS,
    MAX_ALIGNMENT_BYTES,
    MAX_STRIDE,
    GateUp,
    MatrixLayout,
    Operation,
    Order,
    Scaling,
)

_SOME_ADDRESS = 1
"""A layout asks of its offsets and indices only whether they are there."""


class Signature(NamedTuple):
    """All that decides how a call is run. Of an address, only the alignment may count."""

    x: ArrayView
    w: ArrayView
    bias: ArrayView | None
    channel_scale: ArrayView | None
    c: ArrayView | None
    out: ArrayView | None
    offsets: ArrayView | None
    indices: ArrayView | None
    weight: Weight
    options: Options
    token_scaling: Scaling | None = None
    """Of tokens that come quantised."""


class Layouts(NamedTuple):
    operation: Operation
    a: MatrixLayout
    b: MatrixLayout
    c: MatrixLayout | None
    d: MatrixLayout
    group_rows: int
    """From one stacked expert's first row to the next one's."""
    out_shape: tuple[int, ...]
    copies: dict[str, str]
    """Arguments that no kernel can read in place, with the type that a packed copy must have."""

    def problem(self) -> Problem:
        return describe(self.operation, self.a, None, self.b, None, self.c, self.d)


def of_call(x: Array, parameters: Parameters, options: Options, extras: Extras) -> Signature:
    if isinstance(x, Fp8Activations):
        view = view_of(x.data)._replace(address=x.matrix_param().address, dtype=Element.E4M3)
        if (ordinal := view_of(x.scales).ordinal) != view.ordinal:
            raise InvalidProblem(f"x is on GPU {view.ordinal}, but its scales are on GPU {ordinal}")
    elif (view := view_of(x)).dtype is Element.E4M3:
        raise InvalidProblem("FP8 tokens need their scales: pass gemmtune.Fp8Activations")
    c, out, offsets, indices = map(_view, (extras.c, extras.out, extras.offsets, extras.indices))
    return of_layer(parameters, options)._replace(
        x=view,
        c=c,
        out=out,
        offsets=offsets,
        indices=indices,
        token_scaling=x.scaling if isinstance(x, Fp8Activations) else None,
    )


def of_layer(parameters: Parameters, options: Options) -> Signature:
    """That of the plainest call that the layer could be given, with a single token."""
    weight = as_weight(parameters.w)
    w, fields = weight.view(), weight.problem_fields()
    asked = None if options.out_dtype is None else parse_element(options.out_dtype)
    either_half = Element.FP16 if asked is Element.FP16 else Element.BF16
    dtype = fields.get("a_dtype", either_half) if fields else w.dtype
    x = ArrayView(0, (1, *w.shape[-1:]), (0, 1), dtype, w.ordinal)
    offsets = ArrayView(0, (w.shape[0] + 1,), (1,), "int32", w.ordinal) if w.shape[2:] else None
    bias, scale = _view(parameters.bias), _view(parameters.channel_scale)
    return Signature(x, w, bias, scale, None, None, offsets, None, weight, options)


def lay_out(call: Signature) -> Layouts:
    """Raises InvalidProblem, naming the argument, for a call that means nothing."""
    x, w, operation = call.x, call.w, _operation(call)
    _check_inputs(call)
    *groups, n, _ = w.shape
    out_n = n // 2 if operation.activation in GATED_ACTIVATIONS else n
    out_shape = (*(call.indices.shape if call.indices else x.shape[:-1]), out_n)
    rows_only = bool(groups or operation.dtype)
    d = _output(call, out_shape, rows_only)

    copies: dict[str, str] = {}
    invariant = operation.batch_invariant
    a, b = _matrix(x, rows_only), _weights(call, rows_only)
    if a is None or (invariant and not _is_as_if_packed(a)):
        a, copies["x"] = _packed(x.shape, x.dtype), x.dtype
    if b is None:
        b, copies["w"] = _packed(w.shape[-2:], w.dtype), w.dtype
    group_rows = w.strides[0] // b.stride if groups and groups[0] > 1 and b.stride else n
    b = replace(b, order=b.order.flipped, rows=b.cols, cols=b.rows)  # B is the weight's transpose.
    c = None
    if call.c:
        _check_shape("c", call.c, out_shape)
        c = _matrix(call.c, rows_only) if call.c.dtype == d.element else None
        if c is None or c.order is not d.order or (invariant and not _is_as_if_packed(c)):
            c, copies["c"] = d, d.element
    for name, shape, dtype in (
        ("bias", (*groups, n), d.element),
        ("channel_scale", (*groups, n), Element.FP32),
        ("offsets", [count + 1 for count in groups], "int32"),
        ("indices", out_shape[:1], "int32"),
    ):
        if vector := getattr(call, name):
            _check_shape(name, vector, tuple(shape))
            # cuBLASLt reads the bias in wide loads.
            misaligned = name == "bias" and vector.address % MAX_ALIGNMENT_BYTES
            if misaligned or vector.dtype != dtype or not vector.contiguous:
                copies[name] = dtype

    if groups:
        [num] = groups
        gathers = _SOME_ADDRESS if call.indices else 0
        a = replace(a, rows=d.rows, num=num, offsets=_SOME_ADDRESS, indices=gathers)
        b, d = replace(b, num=num), replace(d, num=num, offsets=_SOME_ADDRESS)
    return Layouts(operation, a, b, c, d, group_rows, out_shape, copies)


def _check_inputs(call: Signature) -> None:
    x, w = call.x, call.w
    for name, view in call._asdict().items():
        if isinstance(view, ArrayView) and view.ordinal != x.ordinal:
            raise InvalidProblem(f"x is on GPU {x.ordinal}, but {name} is on GPU {view.ordinal}")
    for name, view in (("x", x), ("w", w), ("bias", call.bias), ("c", call.c), ("out", call.out)):
        if view and not isinstance(view.dtype, Element):
            raise InvalidProblem(f"{name} must be bf16, fp16 or fp32, not {view.dtype}")
    for name, view in (("offsets", call.offsets), ("indices", call.indices)):
        if view and (view.dtype not in ("int32", "int64") or len(view.shape) != 1):
            raise InvalidProblem(f"{name} must be an int32 vector, not {view.dtype} {_list(view)}")

    for array in call.weight.arrays():
        if (ordinal := view_of(array).ordinal) != w.ordinal:
            raise InvalidProblem(f"w is on GPU {w.ordinal}, but its scales are on GPU {ordinal}")

    if call.offsets is None and len(w.shape) != 2:
        raise InvalidProblem(f"w must be [n, k], not {_list(w)}; experts go to grouped_linear")
    if call.indices and not (call.offsets and x.shape[0] >= min(call.indices.shape[0], 1)):
        raise InvalidProblem("indices need offsets, and at least one row of x to name")
    if call.offsets and (len(w.shape) != 3 or not w.shape[0] or len(x.shape) != 2):
        raise InvalidProblem(
            f"w must be [experts, n, k] and x [rows, k], not {_list(w)} and {_list(x)}"
        )
    if x.shape[-1:] != w.shape[-1:]:
        raise InvalidProblem(f"x is {_list(x)} and w is {_list(w)}: their last sizes, k, differ")
    if fields := call.weight.problem_fields():
        if fields.get("a_dtype", x.dtype) != x.dtype:
            raise InvalidProblem(f"w was packed for {fields['a_dtype']} activations, not {x.dtype}")
    elif usual_format(Element(w.dtype)).quantised:
        raise InvalidProblem(f"{w.dtype} weights need their scales: see gemmtune.load_weight")
    elif x.dtype != w.dtype:
        raise InvalidProblem(f"x is {x.dtype} but w is {w.dtype}")


def _operation(call: Signature) -> Operation:
    fields, options = call.weight.problem_fields(), call.options
    gate_up = gate_up_layout(call.weight, options)
    if gate_up and fields and not call.weight.gate_up:
        _require_readable_in_place(call.weight, gate_up)
    return Operation(
        beta=float(call.c is not None),
        bias=call.bias is not None,
        channel_scale=call.channel_scale is not None,
        activation=options.activation,
        gate_up=gate_up,
        dtype=fields.get("dtype"),
        group_size=fields.get("group_size"),
        scaling=_joint_scaling(call.token_scaling, call.weight),
        allow_tf32=options.allow_tf32,
        batch_invariant=options.batch_invariant,
    )


def _require_readable_in_place(weight: Weight, gate_up: GateUp) -> None:
    if gate_up is GateUp.CONCATENATED and parse_format(weight.problem_fields()["dtype"]).packed:
        raise InvalidProblem(
            "a packed weight must be packed again to interleave gate and up: "
            "give it to client.prepare, or make it with interleave_gate_up"
        )
    (weight.first if isinstance(weight, PointerTable) else weight).as_gate_up(gate_up)


def _joint_scaling(tokens: Scaling | None, weight: Weight) -> Scaling | None:
    """One scale for a whole operand can stand for a scale for each of its rows."""
    weights: Scaling | None = weight.problem_fields().get("scaling")
    if tokens in (None, weights):
        return weights
    if not weights and weight.activation_scheme and tokens is not Scaling.BLOCK:
        return None  # The format has only one way.
    if {tokens, weights} == {Scaling.TENSOR, Scaling.CHANNEL}:
        return Scaling.CHANNEL
    theirs = f"{weights} scales" if weights else "no FP8 scales"
    raise InvalidProblem(f"x has FP8 {tokens} scales, but w has {theirs}")


def _output(call: Signature, shape: tuple[int, ...], rows_only: bool) -> MatrixLayout:
    asked = None if call.options.out_dtype is None else parse_element(call.options.out_dtype)
    if call.out is None:
        usual = Element.BF16 if call.x.dtype is Element.E4M3 else call.x.dtype
        return _packed(shape, asked or usual)
    _check_shape("out", call.out, shape)
    if asked not in (None, call.out.dtype):
        raise InvalidProblem(f"out is {call.out.dtype}, but out_dtype is {asked}")
    if layout := _matrix(call.out, rows_only):
        if call.options.batch_invariant and not _is_as_if_packed(layout):
            raise InvalidProblem("with batch_invariant, out must be aligned as packed rows are")
        return layout
    lines = "rows" if rows_only else "rows or columns"
    raise InvalidProblem(
        f"out must have contiguous, evenly spaced {lines}, not strides {list(call.out.strides)}"
    )


def _weights(call: Signature, rows_only: bool) -> MatrixLayout | None:
    """One matrix, as it is stored: [n, k]. None if experts are not whole rows apart."""
    w = call.w
    if isinstance(call.weight, PointerTable):
        return replace(_packed(w.shape[1:], w.dtype), ld=0, address=call.weight.alignment_bytes)
    if call.weight.padding:  # Even a single row has its stride.
        return replace(_packed(w.shape[-2:], w.dtype), ld=w.strides[-2], address=w.address)
    layout = _matrix(w._replace(shape=w.shape[-2:], strides=w.strides[-2:]), rows_only)
    if layout and len(w.shape) == 3 and w.shape[0] > 1 and 0 not in w.shape:
        group_rows, remainder = divmod(w.strides[0], layout.stride)
        if remainder or not 1 <= group_rows <= MAX_STRIDE:
            return None
    return layout


def _matrix(view: ArrayView, rows_only: bool) -> MatrixLayout | None:
    """Fold the leading dimensions into rows. None if one stride cannot describe the result."""
    layout = replace(_packed(view.shape, view.dtype), address=view.address)
    if 0 in view.shape:
        return layout
    # A dimension of one may have any stride.
    leading = [pair for pair in zip(view.shape[:-1], view.strides, strict=False) if pair[0] > 1]
    if any(outer != extent * inner for (_, outer), (extent, inner) in pairwise(leading)):
        return None
    column_stride = view.strides[-1] if layout.cols > 1 else 1
    row_stride = leading[-1][1] if leading else layout.cols
    if column_stride == 1 and layout.cols <= row_stride <= MAX_STRIDE:
        return replace(layout, ld=row_stride)
    if row_stride == 1 or not leading:
        fits = not rows_only and layout.rows <= column_stride <= MAX_STRIDE
        return replace(layout, order=Order.COL, ld=column_stride) if fits else None
    return None


def _is_as_if_packed(layout: MatrixLayout) -> bool:
    """A single row has no stride or order, so only such a layout has the same key at every m."""
    packed = replace(layout, order=Order.ROW, ld=None, address=0)
    return (layout.order, layout.alignment_bytes) == (Order.ROW, packed.alignment_bytes)


def _packed(shape: tuple[int, ...], dtype: str) -> MatrixLayout:
    return MatrixLayout(Element(dtype), Order.ROW, math.prod(shape[:-1]), shape[-1])


def _check_shape(name: str, view: ArrayView, shape: tuple[int, ...]) -> None:
    if tuple(view.shape) != shape:
        raise InvalidProblem(f"{name} must be {list(shape)}, not {_list(view)}")


def _list(view: ArrayView) -> list[int]:
    return list(view.shape)


def _view(array: Array | None) -> ArrayView | None:
    return None if array is None else view_of(array)
