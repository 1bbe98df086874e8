"""A linear layer as a function that behaves like PyTorch's own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gemmtune import _torch_ops
from gemmtune._client import Client
from gemmtune_kernels.dispatch import launching
from gemmtune_kernels.dispatch.arguments import NO_EXTRAS, Options, Parameters, parameters_of
from gemmtune_kernels.formats.dense import DenseWeight
from gemmtune_kernels.formats.weight import QuantisedWeight, Weight
from gemmtune_kernels.values.dtypes import Element

_HALF_DTYPES = {Element.BF16: torch.bfloat16, Element.FP16: torch.float16}
_AUTOCAST_DTYPES = (*_HALF_DTYPES.values(), torch.float32)


def linear(
    client: Client,
    x: Tensor,
    w: Tensor | Weight,
    bias: Tensor | None = None,
    *,
    epilogue: str | None = None,
    gate_up: str | None = None,
    batch_invariant: bool = False,
    pdl: bool = False,
) -> Tensor:
    """`Client.linear`, following `torch.autocast` as `torch.nn.functional.linear` does."""
    options = Options(epilogue, gate_up, batch_invariant=batch_invariant, pdl=pdl)
    return multiply(client, x, parameters_of(w, bias), options)


def multiply(
    client: Client,
    x: Tensor,
    parameters: Parameters,
    options: Options,
    state: Mapping[str, Any] | None = None,
) -> Tensor:
    """`state` is for a compiler: the buffers that hold a module's quantised weight."""
    dtype, w = None, parameters.w
    if isinstance(x, Tensor) and torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        allowed = w.token_elements if isinstance(w, QuantisedWeight) else ()
        x = _cast(x, _HALF_DTYPES[allowed[0]] if len(allowed) == 1 else dtype)
        cast_w = _cast(w, dtype)
        if cast_w is not w:  # PDL would read a weight that is still being cast.
            parameters, options = parameters._replace(w=cast_w), options._replace(pdl=False)

    y: Tensor
    if torch.compiler.is_compiling():  # `torch.export` runs this code, rather than reading it.
        y = _torch_ops.linear(client._dispatcher.name, x, parameters, options, NO_EXTRAS, state)
    else:
        y = launching.multiply(client._dispatcher, x, parameters, options)
    return y if dtype is None else y.to(dtype)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, DenseWeight) and value.data.dtype != dtype:
        return DenseWeight(_cast(value.data, dtype), value.gate_up)
    return (
        value.to(dtype) if isinstance(value, Tensor) and value.dtype in _AUTOCAST_DTYPES else value
    )
