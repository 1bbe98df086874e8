"""A linear layer as a server's compiled graph calls it.

The op is given only the weight's own tensor, and finds the rest by its address. So every block of a
model traces to the same graph, which is compiled once, and which holds nothing of this process.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from gemmtune_kernels.dispatch.arguments import Options
from gemmtune_kernels.dispatch.dispatcher import Dispatcher
from gemmtune_kernels.dispatch.launching import multiply
from gemmtune_kernels.dispatch.layer import Layer
from gemmtune_kernels.formats.fp8_activations import Fp8Activations
from gemmtune_kernels.formats.weight import QuantisedWeight
from gemmtune_kernels.values.layout import GATED_ACTIVATIONS, GateUp, Scaling

OPTIONS = Options(pdl=True)
"""A launch may start early, which is safe because nothing writes a weight that we have taken."""

_DENSE_OPTIONS = {"": OPTIONS} | {
    each: OPTIONS._replace(epilogue=each, gate_up=GateUp.CONCATENATED) for each in GATED_ACTIVATIONS
}
"""By epilogue."""

_quantised = WeakValueDictionary[int, Layer]()


class EngineLinear:
    """Holds a layer for the op. It lives as long as the server's module does."""

    def __init__(self, layer: Layer, dtype: torch.dtype) -> None:
        weight = layer.parameters.w
        self._client, self._dtype = layer.dispatcher.name, dtype
        self._epilogue = layer.options.epilogue or ""
        self._out_features = weight.view().shape[0] // (2 if weight.gate_up else 1)
        # A dense weight is whatever tensor the module holds at the time, which a drafter may swap.
        if isinstance(weight, QuantisedWeight):
            self._layer = _quantised[weight.data.data_ptr()] = layer

    def __call__(
        self, x: Tensor, data: Tensor, bias: Tensor | None, scale: Tensor | None = None
    ) -> Tensor:
        """`data` and `bias` are read from the module, so as to be a graph's inputs.

        Tokens that are FP8 already come with the one `scale` that they share.
        """
        y: Tensor = torch.ops.gemmtune.engine_linear(
            self._client, x, scale, data, bias, self._epilogue, self._out_features, self._dtype
        )
        return y


def _launch(
    client: str,
    x: Tensor,
    scale: Tensor | None,
    data: Tensor,
    bias: Tensor | None,
    epilogue: str,
    out_features: int,
    dtype: torch.dtype,
) -> Any:
    if data.dtype is dtype:
        return multiply(Dispatcher.named(client), x, (data, bias, None), _DENSE_OPTIONS[epilogue])
    layer = _quantised[data.data_ptr()]
    if not _same_memory(bias, layer.parameters.bias):
        layer = Layer(layer.dispatcher, layer.parameters._replace(bias=bias), layer.options)
    if scale is None:
        return layer(x)
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    tokens = Fp8Activations(rows, scale.reshape(1), Scaling.TENSOR)
    return layer(tokens).view(*x.shape[:-1], out_features)


def _same_memory(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.data_ptr() == second.data_ptr()


def _output_of(client: str, x: Tensor, *rest: Any) -> Tensor:
    *_, out_features, dtype = rest
    return x.new_empty((*x.shape[:-1], out_features), dtype=dtype)


# `custom_op` would add more host time than the launch takes, to every layer of every prefill.
torch.library.define(
    "gemmtune::engine_linear",
    "(str client, Tensor x, Tensor? scale, Tensor data, Tensor? bias, "
    "str epilogue, SymInt out_features, ScalarType dtype) -> Tensor",
)
torch.library.impl("gemmtune::engine_linear", "default", _launch)
torch.library.register_fake("gemmtune::engine_linear", _output_of)
