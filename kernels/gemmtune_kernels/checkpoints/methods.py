"""What the settings of each `quant_method` mean."""

from gemmtune_kernels.checkpoints.fp4_schemes import GptOssExperts, Mxfp4
from gemmtune_kernels.checkpoints.grouping import WHOLE_ROW
from gemmtune_kernels.checkpoints.integer_schemes import Awq, Gptq
from gemmtune_kernels.checkpoints.modelopt import OF_MODELOPT, scheme_of_algorithm
from gemmtune_kernels.checkpoints.scaled_schemes import ScaledFp8
from gemmtune_kernels.checkpoints.schemes import Lacking, Scheme
from gemmtune_kernels.checkpoints.settings import Settings
from gemmtune_kernels.formats.mxfp4 import MXFP4
from gemmtune_kernels.formats.scaled import Tokens
from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_kernels.values.layout import FP8_BLOCK, Scaling

LISTS_OF_UNQUANTISED = (
    "modules_to_not_convert",
    "ignored_layers",
    "ignore",
    "exclude",
    "exclude_modules",
    "llm_int8_skip_modules",
)
LISTS_OF_BLOCKS = ("block_name_to_quantize", "to_quant_block_names")
"""The first that is given holds the only blocks that are quantised."""
OF_ANY_METHOD = {
    *LISTS_OF_UNQUANTISED,
    *LISTS_OF_BLOCKS,
    *("quant_method", "method", "lm_head", "producer", "provider"),
    *("kv_cache_scheme", "kv_cache_quant_algo", "static_kv_dtype", "static_kv_granularity"),
    *("static_attention_dtype", "static_attention_granularity"),
    *("dequantize", "run_compressed", "use_optimized_inference"),  # How Transformers runs it.
}

_OF_CALIBRATION = {
    # AutoGPTQ, Optimum and Transformers.
    *("damp_percent", "true_sequential", "dataset", "tokenizer", "batch_size", "pad_token_id"),
    *("model_seqlen", "module_name_preceding_first_block"),
    *("cache_block_outputs", "model_name_or_path", "model_file_base_name"),
    # GPTQModel.
    *("damp_auto_increment", "act_group_aware", "hyb_act", "mse", "calibration", "hessian"),
    *("fallback", "gptaq", "foem"),
    # AutoRound, in whichever format it exports.
    *("autoround_version", "iters", "lr", "minmax_lr", "nsamples", "seqlen", "amp", "train_bs"),
    *("enable_minmax_tuning", "enable_quanted_input", "enable_norm_bias_tuning", "scale_dtype"),
    *("gradient_accumulate_steps", "low_gpu_mem_usage"),
    *("act_bits", "act_data_type", "act_dynamic", "act_group_size", "act_sym"),
}
"""These chose the codes, and have no bearing on what the codes mean."""
_OF_OTHER_KERNELS = {
    *("backend", "use_exllama", "disable_exllama", "exllama_config", "use_cuda_fp16"),
    *("max_input_length", "do_fuse", "fuse_max_seq_len", "modules_to_fuse"),
}
_OF_INTEGERS = {
    *("bits", "w_bit", "group_size", "q_group_size", "data_type", "sym", "zero_point", "meta"),
    *("desc_act", "static_groups", "checkpoint_format", "format", "version", "is_marlin_format"),
    *("pack_dtype", "dynamic", "modules_in_block_to_quantize", "packing_format", "extra_config"),
}
_OF_FP8 = {
    *("activation_scheme", "weight_block_size", "fmt", "scale_fmt", "expert_dtype"),
    *("modules_to_convert", "weight_per_tensor", "act_per_tensor"),
    *("store_dtype", "mxfp4_block_size"),
}
_OF_AUTO_ROUND_FP8 = _OF_CALIBRATION | {"bits", "data_type", "group_size", "sym", "extra_config"}
"""It says again, in its own terms, what the settings of FP8 say."""
_AUTO_ROUND_PACKINGS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "gemm",
}
"""Each is one of GPTQ's or AWQ's layouts."""


def scheme_of_method(settings: Settings) -> Scheme:
    """For any config but those of compressed-tensors."""
    method = settings.word("quant_method")
    if method in ("awq", "awq_marlin", "gptq", "gptq_marlin"):
        return _integers(settings, method.removesuffix("_marlin"))
    if method == "auto-round":
        return _auto_round(settings)
    if method == "fp8":
        return _fp8(settings)
    if method == "fbgemm_fp8":
        settings.expect_only({*OF_ANY_METHOD, "activation_scale_ub"})
        return ScaledFp8(Scaling.CHANNEL, Tokens.DYNAMIC)
    if method == "mxfp4":
        settings.expect_only(OF_ANY_METHOD)
        return GptOssExperts()
    if settings.get("quant_algo"):
        scheme = scheme_of_algorithm(settings)
        if not isinstance(scheme, Lacking):
            settings.expect_only(OF_ANY_METHOD | OF_MODELOPT)
        return scheme
    if method == "bitsandbytes":
        four_bits = settings.word("bnb_4bit_quant_type") or "fp4"
        return Lacking(f"bitsandbytes {four_bits if settings.get('load_in_4bit') else 'int8'}")
    return Lacking(method or "an unnamed method")


def scheme_of_experts(settings: Settings) -> Scheme | None:
    """Where routed experts are not stored as an FP8 model's other layers are."""
    name = settings.word("expert_dtype") or settings.word("store_dtype")
    if name in ("", "fp8"):
        return None
    settings.expect("mxfp4_block_size", str(MXFP4.group_size))
    return Mxfp4() if name in ("fp4", "mxfp4") else Lacking(name)


def group_size_of(settings: Settings, default: int) -> int:
    size = settings.integer("group_size", "q_group_size", default=default)
    if size < 1 and size != WHOLE_ROW:
        raise InvalidProblem(f"{settings.path}group_size must be positive or -1, not {size}")
    return size


def in_blocks(block: object, scheme: ScaledFp8) -> Scheme:
    """The scheme, provided that its blocks are those that the kernels have."""
    sides = block if isinstance(block, list | tuple) else str(block).split("x")
    if [str(side).strip().removesuffix(".0") for side in sides] != [str(FP8_BLOCK)] * 2:
        return Lacking(f"fp8 in blocks of {block}")
    return scheme


def _integers(settings: Settings, method: str) -> Scheme:
    bits, data_type = settings.integer("bits", "w_bit", default=4), settings.word("data_type")
    if bits not in ((4,) if method == "awq" else (4, 8)) or data_type not in ("", "int"):
        return Lacking(f"{bits}-bit {data_type or method}")
    settings.expect_only(OF_ANY_METHOD | _OF_INTEGERS | _OF_CALIBRATION | _OF_OTHER_KERNELS)
    settings.expect("pack_dtype", "int32", "torch.int32")
    settings.expect("is_marlin_format", "false")
    settings.expect("act_bits", "16", "32")
    group_size = group_size_of(settings, default=128)
    layouts = ("gemm",) if method == "awq" else ("gptq", "gptq_v2")
    for name in ("checkpoint_format", "format", "version"):
        settings.expect(name, *layouts)
    if method == "awq":
        return Awq(group_size)
    return Gptq(
        group_size,
        # Configs that name no format are older than version 2.
        settings.word("checkpoint_format", "format", "version") or "gptq",
        by_gptqmodel="gptqmodel" in settings.section("meta").word("quantizer"),
        symmetric=settings.flag("sym", default=True),
        bits=bits,
        may_reorder=settings.flag("desc_act") and not settings.flag("static_groups"),
    )


def _auto_round(settings: Settings) -> Scheme:
    packing = settings.word("packing_format") or "auto_round:auto_gptq"
    if not (layout := _AUTO_ROUND_PACKINGS.get(packing)):
        return Lacking(f"{settings.word('data_type') or 'int'} packed as {packing}")
    exported = settings.overridden_by(Settings({"checkpoint_format": layout}))
    return _integers(exported, "awq" if layout == "gemm" else "gptq")


def _fp8(settings: Settings) -> Scheme:
    if settings.word("fmt") not in ("", "e4m3", "float8_e4m3fn"):
        return Lacking(f"fp8 {settings.word('fmt')}")
    of_writer = _OF_AUTO_ROUND_FP8 if settings.get("autoround_version") else set()
    settings.expect_only(OF_ANY_METHOD | _OF_FP8 | of_writer)
    settings.expect("activation_scheme", "dynamic", "static")
    settings.expect("scale_fmt", "float", "ue8m0")
    settings.expect("weight_per_tensor", "false")
    settings.expect("act_per_tensor", "false")
    powers_of_two = settings.word("scale_fmt") == "ue8m0"
    activations = Tokens.DYNAMIC_UE8M0 if powers_of_two else Tokens.DYNAMIC
    if settings.word("activation_scheme") == "static":
        activations = Tokens.STATIC
    if block := settings.get("weight_block_size"):
        return in_blocks(block, ScaledFp8(Scaling.BLOCK, activations, powers_of_two))
    return ScaledFp8(Scaling.TENSOR, activations, powers_of_two)
