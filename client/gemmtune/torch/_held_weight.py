"""A module that holds a weight, so that it moves, and is saved, with its model."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from gemmtune_kernels.formats.weight import QuantisedWeight, Weight
from gemmtune_kernels.values.errors import InvalidProblem

_HEADER_NAME = "weight_header"


class HeldWeight(nn.Module):
    """A dense weight is the parameter `weight`, and a quantised one's arrays are buffers."""

    bias: nn.Parameter | None

    def __init__(self, weight: nn.Parameter | Weight, bias: nn.Parameter | None = None) -> None:
        super().__init__()
        self._header: list[int] = []
        self._array_names: tuple[str, ...] = ()
        self._quantised: QuantisedWeight | None = None
        if isinstance(weight, Weight) and bias is None and weight.bias is not None:
            bias = nn.Parameter(weight.bias, requires_grad=False)
        if isinstance(weight, QuantisedWeight):
            weight = weight.padded()
            self.out_features, self.in_features = weight.n, weight.k
            self._header, self._quantised = list(weight.header()), weight.with_bias(None)
            self._array_names = tuple(weight.state())
            for name, array in weight.state().items():
                self.register_buffer(f"weight_{name}", array)
            layer: Any = self  # PyTorch leaves the hooks' types out.
            layer.register_state_dict_post_hook(_save_header)
            layer.register_load_state_dict_pre_hook(_check_header)
            layer.register_load_state_dict_pre_hook(_keep_bits)
            layer.register_load_state_dict_post_hook(_follow_loaded_state)
        else:
            if isinstance(weight, Weight):
                weight = nn.Parameter(weight.data, requires_grad=False)
            self.out_features, self.in_features = weight.shape[-2:]
            self.weight = weight
        self.register_parameter("bias", bias)

    @property
    def weight_header(self) -> Tensor:
        """Empty for a dense weight. Checkpointers look for each key of a state as an attribute."""
        return torch.tensor(self._header, dtype=torch.int64, device="cpu")

    def current_weight(self) -> nn.Parameter | QuantisedWeight:
        if self._quantised is None:
            return self.weight
        if not torch.compiler.is_compiling():
            self._follow_buffers(self._weight_state())
        return self._quantised

    def extra_repr(self) -> str:
        weight = self._quantised or f"n={self.out_features} k={self.in_features}"
        return f"{weight}, bias={self.bias is not None}"

    def _weight_state(self) -> dict[str, Any]:
        return {name: getattr(self, f"weight_{name}") for name in self._array_names}

    def _follow_buffers(self, state: Mapping[str, Any]) -> None:
        """Moving a module, or assigning to its state, replaces them. The old ones must be freed."""
        if any(getattr(self._quantised, name) is not array for name, array in state.items()):
            self._quantised = QuantisedWeight.restore(self._header, state)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A quantised weight moves with its model, but is never cast."""
        before = dict(self.named_buffers())
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, array in self.named_buffers():
            if array.dtype != before[name].dtype:
                setattr(self, name, before[name].to(array.device))
        self._follow_buffers(self._weight_state())
        return self


def _save_header(layer: HeldWeight, state: dict[str, Any], prefix: str, _: object) -> None:
    state[prefix + _HEADER_NAME] = layer.weight_header


def _check_header(layer: HeldWeight, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Packed weights of other formats can have the same shape, so the header must match."""
    key, (*_, missing_keys, _, _) = prefix + _HEADER_NAME, rest
    if (saved := state.pop(key, None)) is None:
        missing_keys.append(key)
    elif not saved.is_meta and saved.tolist() != layer._header:
        keys = {name: f"{prefix}weight_{name}" for name in layer._array_names}
        weight = _padded(saved.tolist(), {name: state.get(each) for name, each in keys.items()})
        if weight is None or list(weight.header()) != layer._header:
            raise RuntimeError(
                f"{key} is {saved.tolist()}, but this layer's is {layer._header}: the weight was "
                "packed for another size, type, format or layout version"
            )
        state.update({keys[name]: array for name, array in weight.state().items()})


def _padded(header: list[int], arrays: Mapping[str, Any]) -> QuantisedWeight | None:
    """A weight may have been saved without its padding. None if these make no weight."""
    try:
        return QuantisedWeight.restore(header, arrays).padded()
    except InvalidProblem:
        return None


def _keep_bits(layer: HeldWeight, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """FP8 codes come as bytes or as floats, and a copy would convert one to the other by value."""
    key, own = f"{prefix}weight_data", layer.get_buffer("weight_data")
    saved = state.get(key)
    if isinstance(saved, Tensor) and saved.dtype != own.dtype and saved.itemsize == own.itemsize:
        state[key] = saved.view(own.dtype)


def _follow_loaded_state(layer: HeldWeight, _: object) -> None:
    layer._follow_buffers(layer._weight_state())
