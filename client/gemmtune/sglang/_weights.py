"""The reader for each of SGLang's quantisation methods, or for the scheme within it."""

from gemmtune._engines.weights import integers, scaled
from gemmtune._engines.weights.loaded import Loaded, Reader, dense
from gemmtune_kernels.formats.weight import Weight


def _pack_quantized(loaded: Loaded) -> Weight:
    return integers.pack_quantized(loaded, loaded.method.quant_type.size_bits)


def _pack_quantized_experts(loaded: Loaded) -> Weight:
    return integers.pack_quantized_experts(loaded, loaded.method, symmetric=loaded.method.sym)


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
    "Fp8LinearMethod": scaled.fp8,
    "Fp8MoEMethod": scaled.fp8,
    "CompressedTensorsW8A8Fp8": scaled.fp8,
    "CompressedTensorsW8A8Fp8MoE": scaled.fp8,
    "ModelOptFp8LinearMethod": scaled.fp8,
    "ModelOptFp8MoEMethod": scaled.fp8,
    "CompressedTensorsW8A8Int8": scaled.int8,
}
