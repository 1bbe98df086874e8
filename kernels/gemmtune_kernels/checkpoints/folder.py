"""The weights of a model's folder, as Hugging Face lays it out."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gemmtune_kernels.checkpoints.fp4_schemes import GPT_OSS_PROJECTIONS
from gemmtune_kernels.checkpoints.layer import PLAIN_TYPES, read_layer, understood
from gemmtune_kernels.checkpoints.module_names import Module
from gemmtune_kernels.checkpoints.schemes import Lacking
from gemmtune_kernels.checkpoints.settings import find_settings, model_setting
from gemmtune_kernels.checkpoints.tensor_files import StoredTensor, read_json, tensors_in
from gemmtune_kernels.formats.weight import Weight
from gemmtune_kernels.formats.workbench import workbench
from gemmtune_kernels.values.errors import InvalidProblem

_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D_MODULES = ("c_attn", "q_attn", "c_proj", "c_fc")
"""These models' linear layers, which unless they are quantised are stored [k, n]."""
_SIGNS_OF_EXPERTS = ("experts", "moe.", "input_linear", "output_linear")
_FLATTENED_EXPERTS = ("w1", "v1", "w2")
"""DBRX joins its experts along their rows."""
_CODE_TYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "float8_e4m3fn")

_Tensors = dict[str, StoredTensor]


def load_checkpoint(
    folder: str | os.PathLike[str], *, like: Any = None, a_dtype: object = None
) -> Mapping[str, Weight]:
    """Each linear layer's and embedding's weight, by its module's name. See `load_weight`.

    A weight is read each time it is looked up, and the mapping keeps none.

    Args:
        folder: It holds config.json, and safetensors files with or without an index.
        like: An array of the library and on the device that the weights are to have. By default
            they are NumPy arrays.
        a_dtype: The activations of layers of grouped integers. By default the model's type.
    """
    return _Checkpoint(Path(folder).absolute(), like, a_dtype)


class _Checkpoint(Mapping[str, Weight]):
    def __init__(self, folder: Path, like: Any, a_dtype: object) -> None:
        config = read_json(folder / "config.json")
        if (model_type := model_setting(config, "dtype", "torch_dtype")) in ("bfloat16", "float16"):
            a_dtype = a_dtype or model_type
        self._folder, self._like, self._a_dtype = folder, like, a_dtype
        self._quantisation = understood(find_settings(config, folder, read_json))
        # ModelOpt makes each Conv1D a Linear, even those that it does not quantise.
        is_converted = self._quantisation.method.startswith("modelopt")
        self._has_conv1d = (
            model_setting(config, "model_type") in _CONV1D_MODELS and not is_converted
        )
        tensors = tensors_in(folder)
        self._layers = _layers_in(tensors)
        self._require_codes_listed(tensors)

    def __getitem__(self, name: str) -> Weight:
        stored = self._layers[name]
        try:
            return read_layer(self._arrays(name, stored), self._quantisation, name, self._a_dtype)
        except InvalidProblem as error:
            raise InvalidProblem(f"{name}: {error}") from None

    def __contains__(self, name: object) -> bool:
        return name in self._layers

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __repr__(self) -> str:
        return f"<{len(self)} weights in {self._folder}>"

    def _require_codes_listed(self, tensors: _Tensors) -> None:
        """A format that gemmtune lacks names its tensors in its own way, which hides its layers."""
        listed = {tensor.name for stored in self._layers.values() for tensor in stored.values()}
        for name, tensor in tensors.items():
            if tensor.dtype in _CODE_TYPES and name not in listed:
                scheme = self._quantisation.scheme_of(Module(name.rpartition(".")[0]))
                if isinstance(scheme, Lacking):
                    raise InvalidProblem(f"{name}: {scheme.refusal}")

    def _arrays(self, module: str, stored: _Tensors) -> dict[str, Any]:
        if stacked := _stacked_experts(module, stored):
            raise InvalidProblem(
                f"{', '.join(stacked)} stack all experts in an order of the model's own: "
                "arrange each as [experts, n, k], and pass it to load_weight"
            )
        arrays = {name: tensor.read() for name, tensor in stored.items()}
        if self._has_conv1d and module.endswith(_CONV1D_MODULES) and not _is_quantised(stored):
            arrays["weight"] = arrays["weight"].T.copy()
        if self._like is None:
            return arrays
        return {name: _placed(array, self._like) for name, array in arrays.items()}


def _layers_in(tensors: _Tensors) -> dict[str, _Tensors]:
    modules: dict[str, _Tensors] = defaultdict(dict)
    for tensor in tensors.values():
        module, _, name = tensor.name.rpartition(".")
        projection = name.rpartition("_")[0]
        if projection in GPT_OSS_PROJECTIONS and f"{module}.{projection}_blocks" in tensors:
            module = f"{module}.{projection}"
        modules[module][name] = tensor
    return {name: own for name, stored in modules.items() if (own := _of_product(name, stored))}


def _of_product(module: str, stored: _Tensors) -> _Tensors:
    """The tensors of the module's product, and none if it is a norm, a convolution or the like."""
    if _is_quantised(stored) or _stacked_experts(module, stored):
        return stored
    if "weight" not in stored or len(stored["weight"].shape) != 2:
        return {}
    # A router keeps parameters of the routing beside its weight.
    return {name: stored[name] for name in stored if name.startswith(("weight", "input_", "bias"))}


def _is_quantised(stored: _Tensors) -> bool:
    weight = stored.get("weight")
    if weight and weight.dtype not in PLAIN_TYPES and len(weight.shape) > 1:
        return True
    blocks = (f"{projection}_blocks" for projection in GPT_OSS_PROJECTIONS)
    signs = {"qweight", "weight_packed", "weight_scale", "weight_scale_inv", *blocks}
    return not signs.isdisjoint(stored)


def _stacked_experts(module: str, stored: _Tensors) -> list[str]:
    """Tensors that hold all experts, with axes that no format defines."""
    if not any(sign in module for sign in _SIGNS_OF_EXPERTS) or _is_quantised(stored):
        return []
    return [name for name in stored if len(stored[name].shape) > 2 or name in _FLATTENED_EXPERTS]


def _placed(array: Any, like: Any) -> Any:
    if array.dtype.name == "float8_e8m0fnu":  # CuPy lacks the type, and fp32 holds it exactly.
        array = array.astype("float32")
    with workbench(like) as bench:
        return bench.from_host(array)
