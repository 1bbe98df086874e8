"""The quantisation methods that take the place of SGLang's own, once a layer's weight is ours."""

from typing import Any

from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase, LinearMethodBase
from torch import Tensor

from gemmtune._engines.linear import EngineLinear
from gemmtune_kernels.dispatch.experts import Experts


class LinearMethod(LinearMethodBase):  # type: ignore[misc]
    """It is none of SGLang's own classes, by which a norm decides to quantise its output."""

    def __init__(self, linear: EngineLinear, data_name: str) -> None:
        self._linear, self._data_name = linear, data_name

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._linear(x, getattr(layer, self._data_name), bias)


class ExpertsMethod(FusedMoEMethodBase):  # type: ignore[misc]
    def __init__(self, experts: Experts) -> None:
        self._experts = experts

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        x, chosen = dispatch_output.hidden_states, dispatch_output.topk_output
        return StandardCombineInput(self._experts(x, chosen.topk_ids, chosen.topk_weights))
