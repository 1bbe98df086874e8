"""One weight for a gated layer, so that one GEMM gives silu(x·gate) × (x·up)."""

from dataclasses import replace
from typing import Any

from gemmtune_kernels.formats.biases import interleaved_bias
from gemmtune_kernels.formats.dense import DenseWeight
from gemmtune_kernels.formats.integer_weight import IntegerWeight
from gemmtune_kernels.formats.matrices import interleaved, require_array, type_name
from gemmtune_kernels.formats.weight import QuantisedWeight, Weight
from gemmtune_kernels.formats.workbench import workbench
from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_kernels.values.layout import GATE_INTERLEAVE, GateUp

_DENSE_TYPES = ("bfloat16", "float16", "float32")


def interleave_gate_up(gate: Any, up: Any, *, axis: int | None = None) -> Any:
    """Alternate the output channels of gate and up in runs of eight, as `gated_silu` reads them.

    Args:
        gate, up: Two weights, dense or quantised, or two biases or channel scales.
        axis: The one that counts output channels. By default a vector's only axis, and otherwise
            the last but one. Experts' biases, which are [experts, n], need −1.

    Returns:
        A weight that names its layout, or for biases and channel scales a plain array.
    """
    for part in (gate, up):
        if isinstance(part, Weight) and part.gate_up:
            raise InvalidProblem(f"the weight holds gate and up already, {part.gate_up}")
    biases = [part.bias if isinstance(part, Weight) else None for part in (gate, up)]
    gate, up = (part.data if isinstance(part, DenseWeight) else part for part in (gate, up))
    gate, up = (part.padded() if isinstance(part, Weight) else part for part in (gate, up))
    if isinstance(up, QuantisedWeight):
        up.require_like(gate, "gate and up")
    if isinstance(gate, QuantisedWeight):
        gate.require_like(up, "gate and up")
        return gate.interleaved_with(up)

    require_array("gate", gate)
    require_array("up", up)
    with workbench(gate) as bench:
        arrays = bench.take(gate), bench.take(up)
        forms = [f"{type_name(array)} {list(array.shape)}" for array in (gate, up)]
        if forms[0] != forms[1]:
            raise InvalidProblem(f"gate and up must be alike, not {forms[0]} and {forms[1]}")
        axis = max(gate.ndim - 2, 0) if axis is None else axis
        if not -gate.ndim <= axis < gate.ndim:
            raise InvalidProblem(f"{forms[0]} has no axis {axis}")
        both = bench.give(interleaved(*arrays, GATE_INTERLEAVE, axis), gate.dtype)
    is_weight = axis % gate.ndim == gate.ndim - 2 and type_name(gate) in _DENSE_TYPES
    if not is_weight:
        return both
    return DenseWeight(both, GateUp.INTERLEAVED, bias=interleaved_bias(*biases))


def fold_column_order(gate_up: Weight, down: Weight) -> tuple[Weight, Weight]:
    """The same feed-forward, with no launch between its two GEMMs to reorder the values.

    If `down` is in activation order, the rows of `gate_up` are repacked to give their outputs in
    that order. Only `down` can then read them. Any other pair is returned as it is.
    """
    if not (
        isinstance(gate_up, IntegerWeight)
        and isinstance(down, IntegerWeight)
        and down.column_order is not None
        and not down.activation_scheme  # Without its order, it would quantise its tokens.
        and gate_up.gate_up
        and (gate_up.groups, gate_up.n) == (down.groups, 2 * down.k)
    ):
        return gate_up, down
    with workbench(gate_up.data) as bench:
        runs, in_run = divmod(bench.take(down.column_order), GATE_INTERLEAVE)
        gate_rows = runs * 2 * GATE_INTERLEAVE + in_run
        rows = interleaved(gate_rows, gate_rows + GATE_INTERLEAVE, GATE_INTERLEAVE, -1)
        folded = gate_up.with_rows(bench.give(rows))
        if (bias := gate_up.bias) is not None:
            moved = bench.xp.take_along_axis(bench.take(bias), rows, axis=-1)
            folded = folded.with_bias(bench.give(moved, bias.dtype))
    return folded, replace(down, column_order=None)


def alternating_in_runs(array: Any, axis: int) -> Any:
    """Gate and up, which take turns one by one along an axis, in runs of eight instead."""
    if len(array.shape) <= axis or array.shape[axis] % 2:
        raise InvalidProblem(f"gate and up cannot take turns in a shape of {list(array.shape)}")
    with workbench(array) as bench:
        values, outer = bench.take(array), (slice(None),) * axis
        gate, up = (values[*outer, first::2] for first in range(2))
        return bench.give(interleaved(gate, up, GATE_INTERLEAVE, axis), array.dtype)
