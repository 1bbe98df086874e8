"""Writes one layer's matrix as each format stores it.

compressed-tensors is written by its own library, and `fp8` by block by Transformers' quantiser. The
tools of the others do not come with a server, so their names, packing and configs are written here.
tests/makers/test_serving_checkpoints.py shows that AutoAWQ and GPTQModel save the same.
"""

from typing import NamedTuple

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers import FineGrainedFP8Config
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

GROUP = 128
LARGEST_ACTIVATION = 64
LARGEST_INT8_ACTIVATION = 6
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP}
_FP8 = {"type": "float", "num_bits": 8}
_DYNAMIC = _FP8 | {"dynamic": True}
_INT8 = {"type": "int", "num_bits": 8}
_BY_TOKEN = {"strategy": "token", "dynamic": True}
_FP4 = {"type": "float", "num_bits": 4}
_NVFP4 = _FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
_MXFP4 = _FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
SCHEMES = {
    "w4a16": (_INT4, None),
    "w4a16-zeros": (_INT4 | {"symmetric": False}, None),
    "w4a16-32": (_INT4 | {"group_size": 32, "symmetric": False}, None),
    "w4a16-channel": (_INT4 | {"strategy": "channel", "group_size": None}, None),
    "w4a16-reordered": (_INT4 | {"actorder": "group"}, None),
    "w8a16": (_INT4 | {"num_bits": 8}, None),
    "w8a16-zeros": (_INT4 | {"num_bits": 8, "symmetric": False}, None),
    "w4a8": (_INT4, _FP8 | _BY_TOKEN),
    "nvfp4": (_NVFP4, _NVFP4 | {"dynamic": "local"}),
    "nvfp4-weights": (_NVFP4, None),
    "mxfp4": (_MXFP4, None),
    "int8-channel": (_INT8 | {"strategy": "channel"}, _INT8 | _BY_TOKEN),
    "int8-static": (_INT8 | {"strategy": "tensor"}, _INT8 | {"strategy": "tensor"}),
    "int8-zeros": (_INT8 | {"strategy": "channel"}, _INT8 | _BY_TOKEN | {"symmetric": False}),
    "fp8-weights": (_FP8 | {"strategy": "channel"}, None),
    "fp8-tensor-weights": (_FP8 | {"strategy": "tensor"}, None),
    "fp8-static": (_FP8 | {"strategy": "tensor"}, _FP8 | {"strategy": "tensor"}),
    "fp8-tensor": (_FP8 | {"strategy": "tensor"}, _DYNAMIC | {"strategy": "tensor"}),
    "fp8-channel": (_FP8 | {"strategy": "channel"}, _DYNAMIC | {"strategy": "token"}),
    "fp8-block": (
        _FP8 | {"strategy": "block", "block_structure": [GROUP, GROUP]},
        _DYNAMIC | {"strategy": "group", "group_size": GROUP},
    ),
}
"""Of weights, and of activations."""
_LAYOUTS = {
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "int8": "int-quantized",
    "fp8": "float-quantized",
}


class Stored(NamedTuple):
    tensors: dict[str, torch.Tensor]
    dequantised: torch.Tensor


class _Rounded(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor
    global_scale: torch.Tensor | None
    g_idx: torch.Tensor | None
    dequantised: torch.Tensor


def _scheme(name, targets=("Linear",)):
    weights, activations = SCHEMES[name]
    return QuantizationScheme(
        targets=list(targets),
        weights=weights,
        input_activations=activations,
        format=_LAYOUTS.get(name.partition("-")[0], "pack-quantized"),
    )


def round_to_nearest(w, name):
    args, (n, k) = _scheme(name).weights, w.shape
    g_idx = None
    if name == "w4a16-reordered":  # Layers with one input are calibrated alike.
        g_idx = (torch.randperm(k, generator=torch.Generator().manual_seed(k)) // GROUP).int()
    in_order = w if g_idx is None else w[:, g_idx.argsort()]
    shared = {"tensor": (n, k), "channel": (1, k), "block": (GROUP, GROUP)}
    rows, columns = shared.get(args.strategy, (1, args.group_size))
    tiles = in_order.view(n // rows, rows, k // columns, columns)
    overall = None
    if args.strategy == "tensor_group":  # Each differs, as those of q, k and v may.
        overall = generate_gparam(w.min(), w.max()) / (1 + 3 * torch.rand(1))
    scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args, overall)
    if args.strategy == "tensor":
        scales, zeros = scales.view(1), zeros.view(1)
    dtype = None if (args.type, args.num_bits) == ("float", 4) else args.pytorch_dtype()
    codes = quantize(in_order, scales, zeros, args, dtype=dtype, global_scale=overall)
    dequantised = dequantize(
        codes, scales.float(), zeros, args, torch.float32, global_scale=overall
    )
    if g_idx is not None:
        places = g_idx.argsort().argsort()
        codes, dequantised = codes[:, places], dequantised[:, places]
    return _Rounded(codes, scales, zeros, overall, g_idx, dequantised)


def _input_scale(name):
    """Each differs, as those of gate and up, or of two experts, may."""
    if name == "nvfp4":
        return {"input_global_scale": 1 + torch.rand(1)}
    if name == "int8-static":  # vLLM keeps only one projection's.
        return {"input_scale": torch.tensor([LARGEST_INT8_ACTIVATION / 127])}
    if name != "fp8-static":
        return {}
    return {"input_scale": (1 + torch.rand(1)) * LARGEST_ACTIVATION / 448}


def _words(values, order=range(8)):
    """Packs each row. Field i of a word, from the lowest, holds its value number order[i]."""
    fields = values.long().unflatten(1, (-1, len(order)))[..., list(order)]
    return (fields << torch.arange(0, 32, 32 // len(order))).sum(-1).int()


class CompressedTensors:
    @staticmethod
    def store(w, name):
        rounded, scheme = round_to_nearest(w, name), _scheme(name)
        state = {"weight": w, "weight_scale": rounded.scales, "weight_zero_point": rounded.zeros}
        if rounded.g_idx is not None:
            state["weight_g_idx"] = rounded.g_idx
        if rounded.global_scale is not None:
            state["weight_global_scale"] = rounded.global_scale
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        return Stored(compressor.compress(state | _input_scale(name), scheme), rounded.dequantised)

    @staticmethod
    def config(patterns, plain):
        groups = {
            f"group_{number}": _scheme(name, [f"re:{pattern}"])
            for number, (pattern, name) in enumerate(patterns.items())
        }
        layouts = {scheme.format for scheme in groups.values()}
        return QuantizationConfig(
            config_groups=groups,
            format=layouts.pop() if len(layouts) == 1 else "mixed-precision",
            quantization_status="compressed",
            ignore=plain,
        ).model_dump(mode="json")


class OneGlobalScale(CompressedTensors):
    """Stock gives merged NVFP4 projections one global scale, and is right only if theirs agree."""

    @staticmethod
    def store(w, name):
        tensors, dequantised = stored = CompressedTensors.store(w, name)
        if "weight_global_scale" not in tensors:
            return stored
        shared = torch.tensor([128 * w.shape[1] ** 0.5])
        wanted = tensors["weight_scale"].float() / tensors["weight_global_scale"]
        scales = (wanted * shared).to(torch.float8_e4m3fn)
        change = (scales.float() / shared / wanted).repeat_interleave(16, dim=1)
        tensors |= {"weight_scale": scales, "weight_global_scale": shared}
        return Stored(tensors, dequantised * change)


class Awq:
    @staticmethod
    def store(w, name):
        rounded, order = round_to_nearest(w, name), [0, 2, 4, 6, 1, 3, 5, 7]
        tensors = {
            "qweight": _words(rounded.codes.T + 8, order),
            "qzeros": _words(rounded.zeros.T + 8, order),
            "scales": rounded.scales.T,
        }
        return Stored(tensors, rounded.dequantised)

    @staticmethod
    def config(patterns, plain):
        sizes = {"bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
        in_blocks = [layer for layer in plain if layer != "lm_head"]
        return {"quant_method": "awq", **sizes, "modules_to_not_convert": in_blocks or None}


class Gptq:
    @staticmethod
    def store(w, name):
        rounded = round_to_nearest(w, name)
        in_order = (torch.arange(w.shape[1]) // GROUP).int()
        bits = SCHEMES[name][0]["num_bits"]
        middle, order = 1 << bits - 1, range(32 // bits)
        tensors = {
            "qweight": _words(rounded.codes.long() + middle, order).T,
            "qzeros": _words(rounded.zeros.T + (middle - 1), order),  # One less than it is.
            "scales": rounded.scales.T,
            "g_idx": in_order if rounded.g_idx is None else rounded.g_idx,
        }
        return Stored(tensors, rounded.dequantised)

    @staticmethod
    def config(patterns, plain):
        (name,) = set(patterns.values())
        sizes = {"bits": SCHEMES[name][0]["num_bits"], "group_size": GROUP, "sym": True}
        kind = dict.fromkeys(("quant_method", "method", "format", "checkpoint_format"), "gptq")
        layout = {"desc_act": name == "w4a16-reordered", "pack_dtype": "int32", "lm_head": False}
        return kind | sizes | layout


class Fp8:
    @staticmethod
    def store(w, name):
        rounded = round_to_nearest(w, name)
        scales = {"weight_scale": rounded.scales.float(), **_input_scale(name)}
        scales = {
            key: value.squeeze(0) if value.ndim == 1 else value for key, value in scales.items()
        }
        return Stored({"weight": rounded.codes, **scales}, rounded.dequantised)

    @staticmethod
    def config(patterns, plain):
        (name,) = set(patterns.values())
        return {
            "quant_method": "fp8",
            "activation_scheme": "static" if name == "fp8-static" else "dynamic",
            "ignored_layers": plain,
        }


class FineGrainedFp8:
    @staticmethod
    def store(w, name):
        quantiser = FineGrainedFP8HfQuantizer(FineGrainedFP8Config()).get_quantize_ops()
        named = quantiser.convert({"layer.weight": [w]})
        tensors = {key.removeprefix("layer."): value for key, value in named.items()}
        scales = torch.kron(tensors["weight_scale_inv"], torch.ones(GROUP, GROUP))
        return Stored(tensors, tensors["weight"].float() * scales)

    @staticmethod
    def config(patterns, plain):
        return FineGrainedFP8Config(modules_to_not_convert=plain).to_dict()


class ModelOpt:
    ALGORITHMS = (
        ("nvfp4", "NVFP4"),
        ("nvfp4-weights", "W4A16_NVFP4"),
        ("fp8-static", "FP8"),
        ("fp8-channel", "FP8_PER_CHANNEL_PER_TOKEN"),
    )

    quantiser = CompressedTensors

    @classmethod
    def store(cls, w, name):
        tensors, dequantised = cls.quantiser.store(w, name)
        if "weight_packed" not in tensors:
            scales = {key: value.float().squeeze() for key, value in tensors.items()}
            return Stored(scales | {"weight": tensors["weight"]}, dequantised)
        names = {"weight_global_scale": "weight_scale_2", "input_global_scale": "input_scale"}
        inverses = {new: 1 / tensors[old][0] for old, new in names.items() if old in tensors}
        packed = {"weight": tensors["weight_packed"], "weight_scale": tensors["weight_scale"]}
        return Stored(packed | inverses, dequantised)

    @staticmethod
    def config(patterns, plain):
        (name,) = set(patterns.values())
        algorithm = dict(ModelOpt.ALGORITHMS)[name]
        return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": plain}


class GptOss:
    @staticmethod
    def store_stack(w, name, part):
        """Transformers holds each expert as [k, n]."""
        experts = [CompressedTensors.store(matrix.T.contiguous(), name) for matrix in w]
        pairs, scales = (
            torch.stack([expert.tensors[key] for expert in experts])
            for key in ("weight_packed", "weight_scale")
        )
        tensors = {f"{part}_blocks": pairs.unflatten(-1, (-1, 16)), f"{part}_scales": scales}
        return Stored(tensors, torch.stack([expert.dequantised.T for expert in experts]))

    @staticmethod
    def config(patterns, plain):
        return {"quant_method": "mxfp4", "modules_to_not_convert": plain}
