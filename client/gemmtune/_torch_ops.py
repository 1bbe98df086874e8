"""Every launch as a PyTorch op, so that `torch.compile` can put it into a graph.

An op takes only tensors and plain values, so a layer is passed in pieces and put together again.
None of the values belongs to one process, and so a graph that was cached on disk works in the
next. The traced code allocates each output, which lets the compiler plan its memory.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmtune_kernels.dispatch import quantiser
from gemmtune_kernels.dispatch.arguments import Extras, Options, Parameters, as_weight, extras_of
from gemmtune_kernels.dispatch.dispatcher import Dispatcher
from gemmtune_kernels.dispatch.experts import Experts
from gemmtune_kernels.dispatch.launching import multiply
from gemmtune_kernels.dispatch.layer import Layer
from gemmtune_kernels.dispatch.weight_table import PointerTable
from gemmtune_kernels.formats.dense import DenseWeight
from gemmtune_kernels.formats.fp8_activations import Fp8Activations, token_scales_shape
from gemmtune_kernels.formats.weight import GATE_UP_CODES, ActivationScheme, QuantisedWeight, Weight
from gemmtune_kernels.runtime.arrays import refuse_gradients
from gemmtune_kernels.values.dtypes import Element, parse_element
from gemmtune_kernels.values.layout import GATED_ACTIVATIONS, Scaling

_OUT_DTYPES = {Element.BF16: torch.bfloat16, Element.FP16: torch.float16}


class _FlatWeight(NamedTuple):
    arrays: list[Tensor | None]
    """A table's entries, scales and input scale; then those of its first matrix, or the weight."""
    array_names: str
    """Of a quantised weight's `state`."""
    header: list[int]
    """A table's alignment or zero; then a quantised header, or a dense weight's gate and up."""


def linear(
    client: str,
    x: Tensor | Fp8Activations,
    parameters: Parameters,
    options: Options,
    extras: Extras,
    state: Mapping[str, Any] | None = None,
) -> Tensor:
    """`state` stands for a quantised weight's own, where a module holds its arrays."""
    if isinstance(x, Fp8Activations):
        tokens, scales, scaling, dtype = x.data, x.scales, str(x.scaling), torch.bfloat16
    else:
        tokens, scales, scaling, dtype = x, None, None, x.dtype
    weight = as_weight(parameters.w)
    out: Tensor | None = extras.out
    flat = _flattened(weight, state)
    _require_no_gradients(tokens, *flat.arrays, parameters.bias, parameters.channel_scale, extras.c)
    if out is None:
        rows = tokens.shape[:-1] if extras.indices is None else extras.indices.shape
        n = _rows_of(weight) // (2 if options.epilogue in GATED_ACTIVATIONS else 1)
        out = tokens.new_empty((*rows, n), dtype=_out_dtype(options.out_dtype) or dtype)
    _linear(
        client,
        out,
        tokens,
        scales,
        scaling,
        *flat,
        parameters.bias,
        parameters.channel_scale,
        extras.c,
        extras.offsets,
        extras.indices,
        extras.alpha,
        extras.beta,
        _text(options.epilogue),
        _text(options.gate_up),
        options.batch_invariant,
        options.allow_tf32,
        options.pdl,
    )
    return out


@torch.library.custom_op("gemmtune::linear", mutates_args=("out",))
def _linear(
    client: str,
    out: Tensor,
    x: Tensor,
    x_scales: Tensor | None,
    x_scaling: str | None,
    arrays: Sequence[Tensor | None],
    array_names: str,
    header: Sequence[int],
    bias: Tensor | None,
    channel_scale: Tensor | None,
    c: Tensor | None,
    offsets: Tensor | None,
    indices: Tensor | None,
    alpha: float,
    beta: float,
    epilogue: str | None,
    gate_up: str | None,
    batch_invariant: bool,
    allow_tf32: bool,
    pdl: bool | None,
) -> None:
    parameters = Parameters(_restored(arrays, array_names, header), bias, channel_scale)
    options = Options(epilogue, gate_up, None, batch_invariant, allow_tf32, pdl)
    tokens = x if x_scaling is None else Fp8Activations(x, x_scales, Scaling(x_scaling))
    extras = extras_of(out, c, offsets, indices, alpha, beta)
    multiply(Dispatcher.named(client), tokens, parameters, options, extras)


def experts(
    layers: Experts, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, out: Tensor | None
) -> Tensor:
    (gate_up, gate_up_bias, _), (down, down_bias, _) = (
        layers.gate_up.parameters,
        layers.down.parameters,
    )
    gate_up, down, options = as_weight(gate_up), as_weight(down), layers.gate_up.options
    _require_no_gradients(x, topk_weights, gate_up.data, gate_up_bias, down.data, down_bias)
    out = x.new_empty((x.shape[0], _rows_of(down))) if out is None else out
    _experts(
        layers.down.dispatcher.name,
        out,
        x,
        topk_ids,
        topk_weights,
        layers.expert_map,
        *_flattened(gate_up),
        gate_up_bias,
        *_flattened(down),
        down_bias,
        _text(options.epilogue),
        _text(options.gate_up),
        options.batch_invariant,
        options.pdl,
    )
    return out


@torch.library.custom_op("gemmtune::experts", mutates_args=("out",))
def _experts(
    client: str,
    out: Tensor,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    expert_map: Tensor | None,
    gate_up_arrays: Sequence[Tensor | None],
    gate_up_names: str,
    gate_up_header: Sequence[int],
    gate_up_bias: Tensor | None,
    down_arrays: Sequence[Tensor | None],
    down_names: str,
    down_header: Sequence[int],
    down_bias: Tensor | None,
    epilogue: str | None,
    layout: str | None,
    batch_invariant: bool,
    pdl: bool | None,
) -> None:
    gate_up = Parameters(_restored(gate_up_arrays, gate_up_names, gate_up_header), gate_up_bias)
    down = Parameters(_restored(down_arrays, down_names, down_header), down_bias)
    options = Options(epilogue, layout, batch_invariant=batch_invariant, pdl=pdl)
    layers = Experts.of(Layer, Dispatcher.named(client), gate_up, down, options, expert_map)
    layers(x, topk_ids, topk_weights, out=out)


def quantise(
    x: Tensor, scheme: ActivationScheme, input_scale: Tensor | None, pdl: bool
) -> Fp8Activations:
    data, scales = _quantise(x, str(scheme.scaling), input_scale, scheme.power_of_two, pdl)
    return Fp8Activations(data, scales, scheme.scaling)


@torch.library.custom_op("gemmtune::quantise", mutates_args=())
def _quantise(
    x: Tensor, scaling: str, input_scale: Tensor | None, power_of_two: bool, pdl: bool
) -> tuple[Tensor, Tensor]:
    scheme = ActivationScheme(Element.E4M3, Scaling(scaling), input_scale is not None, power_of_two)
    tokens = quantiser.quantise(x, scheme, input_scale, pdl)
    return tokens.data, tokens.scales


@_quantise.register_fake
def _(x: Tensor, scaling: str, *_: object) -> tuple[Tensor, Tensor]:
    scales_shape = token_scales_shape(Scaling(scaling), x.shape[0], x.shape[1])
    return x.new_empty(x.shape, dtype=torch.uint8), x.new_empty(scales_shape, dtype=torch.float32)


def _flattened(weight: Weight, state: Mapping[str, Any] | None = None) -> _FlatWeight:
    table, alignment_bytes = [None, None, None], 0
    if isinstance(weight, PointerTable):
        table = [weight.data, weight.scales, weight.input_scale]
        alignment_bytes, weight = weight.alignment_bytes, weight.first
    if isinstance(weight, QuantisedWeight):
        state, header = state or weight.state(), weight.header()
        return _FlatWeight([*table, *state.values()], " ".join(state), [alignment_bytes, *header])
    assert isinstance(weight, DenseWeight)
    return _FlatWeight([*table, weight.data], "", [alignment_bytes, weight.gate_up_code])


def _restored(arrays: Sequence[Tensor | None], array_names: str, header: Sequence[int]) -> Weight:
    table, own, (alignment_bytes, *own_header) = arrays[:3], arrays[3:], header
    weight: Weight
    if array_names:
        state = dict(zip(array_names.split(), own, strict=True))
        weight = QuantisedWeight.restore(own_header, state)
    else:
        weight = DenseWeight(own[0], GATE_UP_CODES[own_header[0]])
    return PointerTable(weight, alignment_bytes, *table) if alignment_bytes else weight


def _rows_of(weight: Weight) -> int:
    matrix = weight.first if isinstance(weight, PointerTable) else weight
    rows: int = matrix.n if isinstance(matrix, QuantisedWeight) else matrix.data.shape[-2]
    return rows


def _out_dtype(wanted: object) -> torch.dtype | None:
    if wanted is None or isinstance(wanted, torch.dtype):
        return wanted
    return _OUT_DTYPES.get(parse_element(wanted), torch.float32)


def _text(choice: Any) -> str | None:
    return None if choice is None else str(choice)


def _require_no_gradients(*arrays: object) -> None:
    if torch.is_grad_enabled():
        refuse_gradients(*arrays)
