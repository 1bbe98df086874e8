"""What ModelOpt's `quant_algo` means. The `config_groups` that it derives from that say less."""

from gemmtune_kernels.checkpoints.fp4_schemes import Mxfp4, Nvfp4
from gemmtune_kernels.checkpoints.scaled_schemes import ModelOptFp8, ScaledFp8
from gemmtune_kernels.checkpoints.schemes import Lacking, Scheme
from gemmtune_kernels.checkpoints.settings import Settings
from gemmtune_kernels.formats.mxfp4 import MXFP4
from gemmtune_kernels.formats.nvfp4 import NVFP4
from gemmtune_kernels.formats.scaled import Tokens
from gemmtune_kernels.values.layout import FP8_BLOCK, Scaling

OF_MODELOPT = {
    *("quant_algo", "quantization", "quantized_layers", "config_groups", "group_size"),
    "quant_library",  # In place of quant_method, in earlier releases.
    *("kv_cache_quantized_layers", "kv_cache_schema_version", "kv_cache_deployment_supported"),
}
_SCHEMES: dict[str, Scheme] = {
    "FP8": ModelOptFp8(Scaling.TENSOR, Tokens.STATIC),
    "FP8_PER_CHANNEL_PER_TOKEN": ScaledFp8(Scaling.CHANNEL, Tokens.DYNAMIC),
    "FP8_PB_WO": ScaledFp8(Scaling.BLOCK, Tokens.UNQUANTISED),
    "NVFP4": Nvfp4(),
    "W4A16_NVFP4": Nvfp4(),
    "MXFP4": Mxfp4(),
    "W4A16_MXFP4": Mxfp4(),
}
_GROUP_SIZES = {"NVFP4": NVFP4.group_size, "MXFP4": MXFP4.group_size, "FP8_PB_WO": FP8_BLOCK}


def quantises_only_kv_cache(settings: Settings) -> bool:
    return (
        settings.word("quant_method") in ("", "modelopt")
        and any(map(settings.get, ("kv_cache_quant_algo", "kv_cache_scheme")))
        and not any(map(settings.get, ("quant_algo", "quantized_layers")))
    )


def scheme_of_algorithm(settings: Settings) -> Scheme:
    algorithm = settings.word("quant_algo").upper()
    usual_size = _GROUP_SIZES.get(algorithm.removeprefix("W4A16_"))
    if usual_size and (size := settings.integer("group_size", default=usual_size)) != usual_size:
        return Lacking(f"{algorithm} in groups of {size}")
    return _SCHEMES.get(algorithm, Lacking(algorithm))
