"""The work that is done once for a layer: checking it, and packing what needs that."""

from enum import Enum
from typing import Any

from gemmtune_kernels.dispatch import signature
from gemmtune_kernels.dispatch.arguments import (
    Array,
    Options,
    Parameters,
    as_weight,
    gate_up_layout,
)
from gemmtune_kernels.dispatch.call_plan import launched_problem
from gemmtune_kernels.dispatch.dispatcher import Dispatcher
from gemmtune_kernels.dispatch.layer import Layer
from gemmtune_kernels.dispatch.reorderer import REORDER
from gemmtune_kernels.dispatch.weight_table import PointerTable
from gemmtune_kernels.formats.dense import DenseWeight
from gemmtune_kernels.formats.gating import interleave_gate_up
from gemmtune_kernels.formats.workbench import workbench
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.runtime.arrays import framework_of
from gemmtune_kernels.values.dtypes import Element


def prepare_layer(dispatcher: Dispatcher, parameters: Parameters, options: Options) -> Layer:
    """Raises InvalidProblem for a layer that no call could use."""
    weight = as_weight(parameters.w).padded().aliased()
    vectors = [_alias(parameters.bias), _alias(parameters.channel_scale)]

    layout = gate_up_layout(weight, options)
    if layout and not weight.gate_up and not isinstance(weight, PointerTable):
        weight, options = weight.as_gate_up(layout), options._replace(gate_up=None)
        if weight.gate_up is not layout:  # Packing has interleaved its rows.
            vectors = [_interleaved(vector) for vector in vectors]

    layouts = signature.lay_out(signature.of_layer(Parameters(weight, *vectors), options))
    layouts.problem()
    if weight.column_order is not None:  # No problem's key says so, and so `warmup` cannot know.
        dispatcher.load([REORDER], weight.view().ordinal)
    if "w" in layouts.copies:
        # A workbench waits for the copy, which another stream, or PDL, could otherwise outrun.
        with workbench(weight.data) as bench:
            data = bench.give(bench.take(weight.data), weight.data.dtype)
        weight = DenseWeight(data, weight.gate_up)
    return Layer(
        dispatcher, Parameters(weight, *vectors), Options(*map(_plain, options))
    ).follow_storage()


def _plain(option: Any) -> Any:
    """`torch.compile` can miss that a graph depends on an enum, but not on a string."""
    return option.value if isinstance(option, Enum) else option


def problem_of(layer: Layer, element: Element, gathered: bool = False) -> Problem:
    """What the layer launches for one packed row of such tokens. Only m differs for more."""
    call = signature.of_layer(layer.parameters, layer.options)
    indices = call.offsets._replace(shape=(1,)) if gathered and call.offsets else None
    call = call._replace(x=call.x._replace(dtype=element), indices=indices)
    return launched_problem(call, layer.dispatcher.chooser)


def _alias(array: Array | None) -> Array | None:
    """Moving a module gives its parameters new memory. The layer keeps what it was given."""
    return None if array is None else framework_of(array).alias(array)


def _interleaved(vector: Array | None) -> Array | None:
    if vector is None:
        return None
    half = vector.shape[-1] // 2
    return interleave_gate_up(vector[..., :half], vector[..., half:], axis=-1)
