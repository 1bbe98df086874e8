"""Runs the baselines through vLLM's own Python, with its compiled GEMMs written in PyTorch.

Their repacking leaves the codes in order, so this checks every call, shape and scale but not that.
"""

import tests.serving.fake_h100  # noqa: F401  # isort: skip

from types import SimpleNamespace

import torch
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.scalar_type import ScalarType, scalar_types

from benchmarks.kernels import fp4, operands, other_formats, timing
from benchmarks.kernels.figures import Row
from benchmarks.kernels.suite import Layer
from gemmtune_kernels.backends import vllm
from gemmtune_kernels.backends.vllm.layer import VllmLayer
from gemmtune_kernels.search.vllm_trial import VllmTrial
from gemmtune_kernels.values.device import CATALOGUE
from gemmtune_kernels.verify.routing import Routing
from tests.client.gates import GATES
from tests.kernels.verify.host_memory import HostMemory

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
EXPONENT_BIAS = {torch.bfloat16: 127, torch.float16: 15}

torch.cuda.ExternalStream = int


def verdicts(problem, spoilt):
    """For each baseline, why it is wrong on each routing. `spoilt` names a tensor to reverse."""
    found, routings = {}, list(Routing) if problem.groups else [Routing.EVEN]
    for spec in vllm.baselines(problem, CATALOGUE["h100"]):
        trial = VllmTrial(problem, 0, routings, HostMemory())
        weight = trial.weight
        if spoilt:
            weight = weight._replace(**{spoilt: getattr(weight, spoilt)[..., ::-1, :]})
        layer = VllmLayer(vllm.KERNELS[spec], trial.problem, weight, trial.batches, copies=2)
        batches = range(len(routings))
        found[spec.family] = [trial.judge(b, layer.launch(b, 1, 0)).reason for b in batches]
    return found


def check_peers():
    """The output of each of vLLM's contenders in the kernel benchmarks. Returns their names."""
    operands.DEVICE, operands.ROTATION_BYTES, checked = "cpu", 1, []

    def race(layer, tokens, entrants):
        for name in {fp4.MARLIN, other_formats.CUTLASS, other_formats.CUTLASS_ALONE} & {*entrants}:
            peer = entrants[name]()
            timing.check(peer.unpad(peer.launch(peer.copies[-1])), peer.expected)
            checked.append(name)
        return Row(str(layer), tokens)

    bench = SimpleNamespace(race=race, stored=SimpleNamespace(grouped_linear=print))
    fp4.measure_experts(bench, Layer(192, 96, experts=4, top_k=2), [3])
    other_formats.measure(["int8"], bench, Layer(64, 128), [3])
    return checked


def _op(name):
    return torch.library.impl(name, "CPU")


def _values(words, kind):
    """From GPTQ's [words, n] to [n, k]."""
    codes = words.T.contiguous().view(torch.uint8)
    if kind == scalar_types.float8_e4m3fn:
        return codes.view(E4M3).double()
    if kind.size_bits == 4:
        codes = torch.stack((codes & 15, codes >> 4), -1).flatten(1)
    return E2M1[codes.long()].double() if kind.is_floating_point() else codes.double() - kind.bias


def _scaled(values, scales):
    """`scales` is [groups, n]."""
    return values * scales.T.double().repeat_interleave(values.shape[1] // len(scales), 1)


def _unpermuted(values, permute):
    places = permute(torch.arange(values.numel()).view(values.shape)).flatten()
    return values.flatten()[places.argsort()].view(values.shape)


def _marlin(x, words, bias, scales, global_scale, kind, n, k):
    assert x.is_contiguous() and words.is_contiguous() and scales.is_contiguous()
    assert (x.shape[1], scales.shape[1], words.numel() * 32) == (k, n, n * k * kind.size_bits)
    assert (n % 128, k % 64) == (0, 0) or (n % 64, k % 128) == (0, 0)
    assert (global_scale is not None) == (scales.dtype is E4M3)
    # Marlin leaves a float's exponent as it was stored, and its scales make up for that.
    if scales.dtype is E4M3:
        assert global_scale.dtype is torch.float32 and global_scale.numel() == 1
        scales = (scales.view(torch.uint8).short() << 7).view(torch.float16).double()
        scales *= global_scale.double() / 2.0 ** (EXPONENT_BIAS[x.dtype] - 1)
    elif kind == scalar_types.float8_e4m3fn:
        scales = scales.double() / 2.0 ** (EXPONENT_BIAS[x.dtype] - 7)
    if kind == scalar_types.float4_e2m1f:
        scales = scales.double().view(-1, 4)[:, [0, 2, 1, 3]].reshape(-1, n)
    size = k // len(scales)
    scales = _unpermuted(scales, lambda s: marlin_utils.marlin_permute_scales(s, k, n, size))
    y = (x.double() @ _scaled(_values(words.view(-1, n), kind), scales).T).to(x.dtype)
    return y if bias is None else y + _unpermuted(bias, marlin_utils.marlin_permute_bias)


@_op("_C::gptq_marlin_repack")
def _(words, order, k, n, bits, *_):
    assert words.is_contiguous() and words.shape == (k * bits // 32, n)
    return words.reshape(k // 16, -1).clone()


@_op("_C::marlin_gemm")
def _(x, out, words, bias, scales, x_scales, global_scale, *rest):
    kind, _, n, k = rest[4:8]
    return _marlin(x, words, bias, scales, global_scale, ScalarType.from_id(kind), n, k)


@_op("_moe_C::moe_align_block_size")
def _(topk_ids, experts, block, sorted_ids, expert_ids, padded_count, *_):
    sorted_ids[: topk_ids.numel()] = topk_ids.flatten()  # Only the op below reads them.


@_op("_moe_C::moe_wna16_marlin_gemm")
def _(x, out, words, bias, scales, x_scales, global_scale, *rest):
    experts, top_k, (kind, m, n, k) = rest[4], rest[9], rest[11:15]
    assert out.shape == (m * top_k, n) and len(x) == m
    experts = experts[: m * top_k]
    for expert in experts.unique():
        [rows] = torch.where(experts == expert)
        own = (None if t is None else t[expert] for t in (words, bias, scales, global_scale))
        out[rows] = _marlin(x[rows // top_k], *own, ScalarType.from_id(kind), n, k)
    return out


def _reordered(words, *_):
    assert words.T.is_contiguous()
    return words.clone()


_op("_C::machete_prepack_B")(_reordered)
_op("_C::cutlass_encode_and_reorder_int4b")(_reordered)


@_op("_C::machete_mm")
def _(x, words, kind, out_type, scales, *_):
    return (x.double() @ _scaled(_values(words, ScalarType.from_id(kind)), scales).T).to(x.dtype)


@_op("_C::cutlass_pack_scale_fp8")
def _(scales):
    assert scales.dtype is E4M3 and scales.is_contiguous()
    return scales.clone()


@_op("_C::cutlass_w4a8_mm")
def _(x, words, scales, group_size, channel_scales, token_scales, *_):
    signed = (_values(words, scalar_types.uint4) + 8) % 16 - 8
    w = _scaled(signed, scales).to(E4M3).double() * channel_scales
    return (x.double() * token_scales @ w.T).bfloat16()


@_op("_C::cutlass_scaled_mm")
def _(out, x, w, x_scales, w_scales, bias):
    assert w.T.is_contiguous() and x_scales.numel() in (1, len(x))
    y = x.double() * x_scales @ (w.double() * w_scales.flatten())
    out.copy_(y if bias is None else y + bias)


@_op("_C::dynamic_scaled_int8_quant")
def _(codes, x, scales, zero_points):
    codes.copy_((x / scales.copy_(x.float().abs().amax(1, keepdim=True) / 127)).round())


@_op("_C::silu_and_mul")
def _(out, both):
    out.copy_(GATES["gated_silu"](*both.double().chunk(2, 1)))


@_op("_C::gelu_tanh_and_mul")
def _(out, both):
    out.copy_(GATES["gated_gelu"](*both.double().chunk(2, 1)))


@_op("_C::swigluoai_and_mul")
def _(out, both, *_):
    out.copy_(GATES["clamped_swiglu"](both[:, 0::2].double(), both[:, 1::2].double()))
