"""The reader for each of SGLang's quantisation methods, or for the scheme within it."""

from typing import Any

from sglang.srt.layers.linear import WEIGHT_LOADER_V2_SUPPORTED

from gemmtune._engines.takeover import Left
from gemmtune._engines.weights import fp4, integers, scaled
from gemmtune._engines.weights.loaded import Loaded, Reader, dense
from gemmtune_kernels.formats.weight import Weight


def is_gpt_oss(experts: Any) -> bool:
    """Whether they are in the format of its own checkpoints, which only its own loader reads."""
    config = experts.quant_config
    return bool(experts.with_bias and config and config.get_name() == "mxfp4")


def _pack_quantized(loaded: Loaded) -> Weight:
    return integers.pack_quantized(loaded, loaded.method.quant_type.size_bits)


def _pack_quantized_experts(loaded: Loaded) -> Weight:
    return integers.pack_quantized_experts(loaded, loaded.method, symmetric=loaded.method.sym)


def _w4afp8_experts(loaded: Loaded) -> Weight:
    if loaded.method.weight_quant.actorder == "group":
        raise Left("the server did not load its activation order, so its outputs will be wrong")
    return integers.w4afp8(loaded)


def _modelopt_nvfp4(loaded: Loaded) -> Weight:
    if not loaded.method.quant_config.is_checkpoint_nvfp4_serialized:
        raise Left("SGLang quantises it as it is loaded")
    return fp4.modelopt_nvfp4(loaded)


def _modelopt_weight_only_nvfp4(loaded: Loaded) -> Weight:
    """Of projections that are merged on disk, the older loader sets only the first's scale."""
    sets_all = type(loaded.method).__name__ in WEIGHT_LOADER_V2_SUPPORTED
    scales = loaded["weight_scale_2"]
    if not sets_all and scales.min() != scales.max():
        raise Left("its global scales differ, and SGLang may not have loaded them all")
    return _modelopt_nvfp4(loaded)


def _mxfp4_experts(loaded: Loaded) -> Weight:
    layer = loaded.layer
    if is_gpt_oss(layer):
        sizes = fp4.Unpadded(layer.hidden_size, layer.intermediate_size_per_partition)
        return fp4.gpt_oss_experts(loaded, sizes, bias_name="weight_bias")
    if not loaded["weight"].any():  # SGLang finds no place for `weight_packed`, and passes on.
        raise Left("the server did not load its weights, so its outputs will be wrong")
    raise Left("the plug-in takes MXFP4 experts only from gpt-oss")


READERS: dict[str, Reader] = {
    "UnquantizedLinearMethod": dense,
    "UnquantizedEmbeddingMethod": dense,
    "UnquantizedFusedMoEMethod": dense,
    "AWQLinearScheme": integers.awq,
    "AWQMarlinLinearScheme": integers.awq,
    "AWQMoEScheme": integers.awq,
    "GPTQMarlinLinearScheme": integers.gptq,
    "GPTQMarlinMoEScheme": integers.gptq,
    "CompressedTensorsWNA16": _pack_quantized,
    "CompressedTensorsWNA16MoE": _pack_quantized_experts,
    "CompressedTensorsWNA16TritonMoE": _pack_quantized_experts,
    "CompressedTensorsW4AFP8MoE": _w4afp8_experts,
    "Fp8LinearMethod": scaled.fp8,
    "Fp8MoEMethod": scaled.fp8,
    "CompressedTensorsW8A8Fp8": scaled.fp8,
    "CompressedTensorsW8A8Fp8MoE": scaled.fp8,
    "CompressedTensorsW8A16Fp8": scaled.weight_only_fp8,
    "ModelOptFp8LinearMethod": scaled.fp8,
    "ModelOptFp8MoEMethod": scaled.fp8,
    "CompressedTensorsW8A8Int8": scaled.int8,
    "W8A8Int8LinearMethod": scaled.symmetric_int8,
    "W8A8Int8MoEMethod": scaled.symmetric_int8,
    "CompressedTensorsW4A16Fp4": fp4.compressed_nvfp4,
    "CompressedTensorsW4A16Nvfp4MoE": fp4.compressed_nvfp4,
    "ModelOptFp4LinearMethod": _modelopt_nvfp4,
    "ModelOptNvFp4A16LinearMethod": _modelopt_weight_only_nvfp4,
    "ModelOptNvFp4FusedMoEMethod": _modelopt_nvfp4,
    "CompressedTensorsW4A16Mxfp4": fp4.compressed_mxfp4,
    "Mxfp4MoEMethod": _mxfp4_experts,
}
