"""The reader for each of vLLM's quantisation methods, or for the scheme within it."""

from gemmtune._engines.weights import fp4, integers, scaled
from gemmtune._engines.weights.loaded import Loaded, Reader, dense, read
from gemmtune_kernels.formats.weight import Weight

GPT_OSS_METHOD = "GptOssMxfp4MoEMethod"


def read_weight(loaded: Loaded) -> Weight:
    name = type(loaded.method).__name__
    if name == "ModelOptLinearMethod":  # In later releases, one class serves all its formats.
        name = f"ModelOpt's {type(loaded.method.wkey).__name__}"
    return read(_READERS, name, loaded)


def _pack_quantized(loaded: Loaded) -> Weight:
    return integers.pack_quantized(loaded, loaded.method.num_bits)


def _pack_quantized_experts(loaded: Loaded) -> Weight:
    scheme = loaded.method.weight_quant
    return integers.pack_quantized_experts(loaded, scheme, symmetric=scheme.symmetric)


def _modelopt_fp8(loaded: Loaded) -> Weight:
    has_fp8_tokens = loaded.method.spec.activation is not None
    return scaled.fp8(loaded) if has_fp8_tokens else scaled.weight_only_fp8(loaded)


def _mxfp4_experts(loaded: Loaded) -> Weight:
    return fp4.compressed_mxfp4_experts(loaded, _unpadded(loaded))


def _gpt_oss_experts(loaded: Loaded) -> Weight:
    return fp4.gpt_oss_experts(loaded, _unpadded(loaded), bias_name="bias")


def _unpadded(loaded: Loaded) -> fp4.Unpadded:
    moe = loaded.layer.moe_config
    return fp4.Unpadded(moe.hidden_dim_unpadded, moe.intermediate_size_per_partition_unpadded)


_READERS: dict[str, Reader] = {
    "UnquantizedLinearMethod": dense,
    "UnquantizedEmbeddingMethod": dense,
    "UnquantizedFusedMoEMethod": dense,
    "AutoAWQLinearMethod": integers.awq,
    "AutoAWQMarlinLinearMethod": integers.awq,
    "AutoAWQMoEMethod": integers.awq,
    "AutoGPTQLinearMethod": integers.gptq,
    "AutoGPTQMoEMethod": integers.gptq,
    "CompressedTensorsWNA16": _pack_quantized,
    "CompressedTensorsWNA16MoEMethod": _pack_quantized_experts,
    "CompressedTensorsWNA16MarlinMoEMethod": _pack_quantized_experts,
    "CompressedTensorsW4A8Fp8": integers.w4afp8,
    "CompressedTensorsW4A8Fp8MoEMethod": integers.w4afp8,
    "Fp8LinearMethod": scaled.fp8,
    "Fp8MoEMethod": scaled.fp8,
    "CompressedTensorsW8A8Fp8": scaled.fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": scaled.fp8,
    "CompressedTensorsW8A16Fp8": scaled.weight_only_fp8,
    "ModelOptFp8LinearMethod": scaled.fp8,
    "ModelOptFp8PcPtLinearMethod": scaled.fp8,
    "ModelOptFp8MoEMethod": scaled.fp8,
    "ModelOpt's KFp8StaticTensor": _modelopt_fp8,
    "ModelOpt's KFp8StaticChannel": _modelopt_fp8,
    "CompressedTensorsW8A8Int8": scaled.int8,
    "CompressedTensorsW8A8Int8MoEMethod": scaled.int8,
    "CompressedTensorsW4A4Fp4": fp4.compressed_nvfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": fp4.compressed_nvfp4,
    "ModelOptNvFp4LinearMethod": fp4.modelopt_nvfp4,
    "ModelOptNvFp4W4A16LinearMethod": fp4.modelopt_nvfp4,
    "ModelOptNvFp4FusedMoE": fp4.modelopt_nvfp4,
    "ModelOpt's KNvfp4Static": fp4.modelopt_nvfp4,
    "CompressedTensorsW4A4Mxfp4": fp4.compressed_mxfp4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": _mxfp4_experts,
    "PackedMxfp4MoEMethod": _mxfp4_experts,
    GPT_OSS_METHOD: _gpt_oss_experts,
}
