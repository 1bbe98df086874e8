"""A problem made real in the form that vLLM's kernels take, and a judge of what they return."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy

from gemmtune_kernels.backends.vllm.experts import usual_top_k
from gemmtune_kernels.backends.vllm.kernel import Tensor, Tokens, Weight
from gemmtune_kernels.formats.elements import encode
from gemmtune_kernels.formats.fp4 import Fp4Format
from gemmtune_kernels.formats.integers import IntegerFormat
from gemmtune_kernels.formats.matrices import Array, array_module
from gemmtune_kernels.formats.nvfp4 import NVFP4
from gemmtune_kernels.formats.scales import ScaleGrid
from gemmtune_kernels.formats.w4a8 import W4A8
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.dtypes import HALF_ELEMENTS, Element
from gemmtune_kernels.values.layout import GATE_INTERLEAVE, Activation, GateUp, Scaling
from gemmtune_kernels.verify.memory import Memory
from gemmtune_kernels.verify.routing import Routing
from gemmtune_kernels.verify.scales import Scales
from gemmtune_kernels.verify.trial import Trial, Verdict
from gemmtune_kernels.verify.weights import RandomWeights

_BF16_EXPONENT = 0x7F80
_FAST_SUM_DEPTH = 1024
"""Without block scales, vLLM leaves a whole FP8 sum in the tensor cores, which truncate it at each
step. It is allowed one more tolerance for each stretch of k this long."""


class VllmTrial:
    """With the seed of a race's own trials, it has their routings. Its α is 1."""

    def __init__(
        self, problem: Problem, seed: int, routings: Sequence[Routing], memory: Memory
    ) -> None:
        self.problem = p = _as_vllm_has_it(problem)
        self._memory = memory
        weights = RandomWeights(p, seed, memory)
        self.weight = self._unpacked_weight(weights) if p.format.packed else self._weight(weights)
        top_k = math.gcd(p.m, usual_top_k(p))
        self._trials = [
            Trial(p, seed, routing=routing, weights=weights, top_k=top_k, unfused=True)
            for routing in routings
        ]
        self.batches = [self._tokens(trial) for trial in self._trials]

    def judge(self, batch: int, output: Tensor) -> Verdict:
        """Judge the bytes of a finished output."""
        p, trial, xp = self.problem, self._trials[batch], self._memory.xp
        trial.d.poison()
        d = trial.d.matrix()
        places = xp.asarray(self._rows(trial).argsort())
        d[...] = xp.from_dlpack(output).view(d.dtype)[:, : p.out_n].take(places, axis=0)
        verdict = trial.judge()
        sums_fast = p.a_dtype is Element.E4M3 and p.scaling is not Scaling.BLOCK
        if sums_fast and verdict.error <= 1 + p.k / _FAST_SUM_DEPTH:
            return Verdict(verdict.error)
        return verdict

    def _weight(self, weights: RandomWeights) -> Weight:
        p, stack = self.problem, weights.matrices()
        data = self._memory.xp.stack([stack.matrix(g) for g in range(max(p.groups, 1))])
        scales = self._grid(weights.scales, p.format.weight_scales(p.weight), len(data), p.n)
        return self._of_layer(data, scales, weights.bias)

    def _unpacked_weight(self, weights: RandomWeights) -> Weight:
        p, xp = self.problem, self._memory.xp
        rows, data, scales = xp.asarray(_rows_of_checkpoint(p)), [], []
        for group in range(max(p.groups, 1)):
            codes, scale_bits = _unpacked(p, weights.matrices().matrix(group)[0])
            if p.format.element.bits == 4:
                codes = codes[:, 0::2] | codes[:, 1::2] << 4
            data.append(codes.take(rows, axis=0))
            scales.append(scale_bits.take(rows, axis=0))
        bias = None if weights.bias is None else weights.bias.take(rows, axis=1)
        outer = None
        if weights.scales:  # Ours have a global scale for each row, and vLLM's for each matrix.
            weights.scales = weights.scales.first_for_all()
            outer = self._grid(weights.scales, ScaleGrid(None, None), len(data), p.n)
        stacks = xp.stack(data), xp.stack(scales), bias, None if outer is None else outer[:, 0]
        return self._of_layer(*stacks)

    def _of_layer(self, *stacks: Array | None) -> Weight:
        """A dense layer has no axis for experts."""
        return Weight(*(s if s is None or self.problem.groups else s[0] for s in stacks))

    def _tokens(self, trial: Trial) -> Tokens:
        p, memory, data = self.problem, self._memory, trial.a.matrix()
        scales = self._grid(trial.u, p.format.token_scales(p.weight), 1, len(data))
        tokens = Tokens(data, None if scales is None else scales[0])
        if trial.offsets is None:
            return tokens
        counts = numpy.diff(memory.to_host(trial.offsets))
        experts = numpy.arange(p.groups, dtype=numpy.int32).repeat(counts)[self._rows(trial)]
        return tokens._replace(topk_ids=memory.xp.asarray(experts.reshape(len(data), -1)))

    def _rows(self, trial: Trial) -> Array:
        """The row of D for each of vLLM's, which go by token where ours go by expert."""
        if trial.indices is None:
            return numpy.arange(self.problem.m)
        return self._memory.to_host(trial.indices).argsort(kind="stable")

    def _grid(
        self, scales: Scales | None, grid: ScaleGrid | None, count: int, rows: int
    ) -> Array | None:
        """The scales of `count` matrices that have these many rows."""
        if scales is None or grid is None:
            return None
        flat, param = self._memory.to_host(scales.array), scales.param
        groups, lines, columns = numpy.indices((count, *grid.shape(rows, self.problem.k)))
        places = groups * param.group_stride + lines * param.row_stride + columns * param.k_stride
        return self._memory.xp.asarray(flat[places])


def _as_vllm_has_it(problem: Problem) -> Problem:
    """Its gate comes before its up, and fp16 experts store fp16 where ours store fp32."""
    p = problem
    if p.gated and not p.format.packed:
        p = replace(p, gate_up=GateUp.CONCATENATED)
    if p.out_dtype is Element.FP32:
        p = replace(p, out_dtype=p.a_dtype if p.a_dtype in HALF_ELEMENTS else Element.FP16)
    return p


def _rows_of_checkpoint(p: Problem) -> Array:
    """The row of a packed weight for each of a `Weight`'s."""
    if not p.gated:
        return numpy.arange(p.n)
    order = (0, 2, 1) if p.activation is Activation.CLAMPED_SWIGLU else (1, 0, 2)
    return numpy.arange(p.n).reshape(-1, 2, GATE_INTERLEAVE).transpose(order).reshape(-1)


def _unpacked(p: Problem, packed: Array) -> tuple[Array, Array]:
    """One matrix's codes, and its scales' bits as a checkpoint has them.

    Integers are first changed in place to what vLLM's kernels can stand for.
    """
    if isinstance(p.format, Fp4Format):
        codes, scale_bits = p.format.byte_layout.unpack(packed, p.n, p.k)
        if p.format is NVFP4:
            scale_bits = encode(NVFP4.scale_values(scale_bits), Element.E4M3)
        return codes, scale_bits
    assert isinstance(p.format, IntegerFormat)
    layout = p.format.byte_layout(p.group_size or p.k)
    codes, scale_bits, zeros = layout.unpack(packed, p.n, p.k)
    if p.format is W4A8:
        scale_bits = scale_bits & _BF16_EXPONENT
    zeros = array_module(zeros).full_like(zeros, p.format.symmetric_zero)
    packed[...] = layout.pack(codes, scale_bits, zeros)
    return codes, scale_bits
