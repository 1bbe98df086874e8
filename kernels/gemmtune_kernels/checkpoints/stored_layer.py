"""One layer's tensors, by the names that the checkpoint gives them."""

from collections.abc import Mapping
from typing import Any

from gemmtune_kernels.formats.matrices import require_array
from gemmtune_kernels.values.errors import InvalidProblem

_OF_THE_KV_CACHE = (
    *("k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale", "output_scale"),
    *("k_bias", "v_bias"),
)
"""Stored with the projections of attention, but no part of their products."""


class StoredLayer:
    """Hands out each tensor once, so that those which nothing asked for can be refused."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._left = {
            name: tensor
            for name, tensor in tensors.items()
            if tensor is not None and name not in _OF_THE_KV_CACHE
        }
        self._names = sorted(map(str, self._left))

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def optional(self, *names: str) -> Any:
        """The tensor that goes by one of these names, or None."""
        for name in names:
            if name in self._left:
                require_array(name, self._left[name])
                return self._left.pop(name)
        return None

    def required(self, *names: str) -> Any:
        if (tensor := self.optional(*names)) is None:
            raise InvalidProblem(
                f"the quantisation config calls for the tensor {' or '.join(names)}, "
                f"but the layer has only {', '.join(self._names) or 'None'}"
            )
        return tensor

    def take(self, name: str, *, required: bool) -> Any:
        return self.required(name) if required else self.optional(name)

    def require_zero(self, name: str) -> None:
        """Early releases of compressed-tensors store the zero points of symmetric schemes."""
        tensor = self.optional(name)
        if tensor is not None and any(tensor.reshape(-1).tolist()):
            raise InvalidProblem(f"{name} must be zero in a symmetric layer")

    def require_all_taken(self) -> None:
        if self._left:
            raise InvalidProblem(
                f"the layer holds {', '.join(map(str, self._left))}, which gemmtune does not "
                "understand under this quantisation config"
            )
