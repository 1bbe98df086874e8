"""Changing a server's modules, once it has been settled how their weights are read."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from gemmtune._engines import repacking
from gemmtune._engines.gates import Gate
from gemmtune._engines.linear import EngineLinear
from gemmtune._engines.takeover import Batches, Takeover
from gemmtune_kernels.dispatch.experts import Experts
from gemmtune_kernels.formats.gating import fold_column_order
from gemmtune_kernels.formats.weight import QuantisedWeight, Weight
from gemmtune_kernels.values.layout import Activation, GateUp

TIED = "its weight is tied to another layer's"


def with_shared_weights(model: nn.Module) -> set[nn.Module]:
    owners = defaultdict(list)
    for module in model.modules():
        if isinstance(weight := getattr(module, "weight", None), Tensor):
            owners[weight.data_ptr()].append(module)
    return {module for sharing in owners.values() if len(sharing) > 1 for module in sharing}


def take_linear(
    takeover: Takeover,
    name: str,
    layer: Any,
    weight: Weight,
    gate: Gate | None,
    batches: Batches,
    *,
    adds_bias: bool,
) -> EngineLinear:
    """Unless this raises `Left`, the caller must give the layer a method that calls the result."""
    bias = layer.bias
    if bias is not None and weight.gate_up is GateUp.INTERLEAVED:
        bias = _frozen(repacking.interleaved(bias, -1))
    feeder = takeover.feeders.pop(layer, None)
    if feeder:
        folded, weight = fold_column_order(feeder, weight)
    epilogue = gate.epilogue if gate else None
    linear = takeover.linear(
        name, weight, bias if adds_bias else None, epilogue, layer.params_dtype, batches
    )

    if isinstance(weight, QuantisedWeight):
        _keep_only(layer, {"": weight})
        layer.bias = bias
    if gate:
        gate.remove_activation()
        if gate.reader and bias is None:
            takeover.feeders[gate.reader] = weight
    if feeder and folded is not feeder:
        feeder.data.copy_(folded.data)
    return linear


def take_experts(
    takeover: Takeover,
    name: str,
    layer: Any,
    gate_up: Weight,
    down: Weight,
    epilogue: Activation,
    expert_map: Tensor | None,
    batches: Batches,
) -> Experts:
    """Unless this raises `Left`, the caller must give the layer a method that calls the result."""
    gate_up, down = fold_column_order(gate_up, down)
    experts = takeover.experts(
        name, gate_up, down, epilogue, expert_map, layer.params_dtype, batches, layer.top_k
    )

    if isinstance(gate_up, QuantisedWeight):
        _keep_only(layer, {"w13_": gate_up, "w2_": down})
    del layer.quant_method  # It may be a module, which only a module can replace.
    return experts


def _keep_only(layer: nn.Module, weights: Mapping[str, Weight]) -> None:
    """Free the server's tensors. Code that reads one then fails by name, and misreads nothing."""
    for name, _ in list(layer.named_parameters(recurse=False)):
        if name.startswith(tuple(weights)):
            delattr(layer, name)
    for prefix, weight in weights.items():
        layer.register_parameter(f"{prefix}weight_data", _frozen(weight.data))


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)
