"""The tensors that a server has loaded for one weight."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gemmtune._engines import repacking
from gemmtune._engines.takeover import Left
from gemmtune_kernels.formats.weight import Weight


@dataclass(frozen=True)
class Loaded:
    """One matrix of a layer, or one of its two stacks of experts."""

    layer: Any
    method: Any
    """The quantisation method, or the scheme within it where it has one."""
    widths: Sequence[int]
    """The rows of each projection that is merged in it."""
    gated: bool
    scale_format: str | None
    prefix: str = ""
    """`w13_` or `w2_`, for experts."""

    def get(self, name: str) -> Tensor | None:
        return getattr(self.layer, self.prefix + name, None)

    def __getitem__(self, name: str) -> Tensor:
        tensor: Tensor = getattr(self.layer, self.prefix + name).data
        return tensor


Reader = Callable[[Loaded], Weight]


def read(readers: Mapping[str, Reader], method: str, loaded: Loaded) -> Weight:
    """Raises `Left` for a method that is not known, a subclass of a known one included."""
    if method not in readers:
        raise Left(f"gemmtune does not read the weights of {method}")
    return readers[method](loaded)


def dense(loaded: Loaded) -> Weight:
    return repacking.dense_weight(loaded["weight"], loaded.gated)


def scale_format(hf_config: Any) -> str | None:
    settings = getattr(hf_config, "quantization_config", None)
    return settings.get("scale_fmt") if isinstance(settings, dict) else None
