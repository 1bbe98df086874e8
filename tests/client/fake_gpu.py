"""A GPU for machines without one. It takes CPU tensors, and follows `Operands` to the letter.

So the tests that check `linear` on a GPU also check, anywhere, how the client describes its
arrays. It keeps a log, and compiles only when told to, so that switching can be tested.
The small kernels that run beside a GEMM are the real ones, on the emulator.
"""

import ctypes
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gemmtune_kernels import backends
from gemmtune_kernels.backends.prepared import PreparedKernel
from gemmtune_kernels.dispatch import routing, weight_table
from gemmtune_kernels.planning.context import Context
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.runtime import arrays, devices, driver
from gemmtune_kernels.runtime.auxiliary import AuxiliaryKernel
from gemmtune_kernels.values.arguments import Operands
from gemmtune_kernels.values.device import CATALOGUE
from gemmtune_kernels.values.errors import InfeasibleSpec
from gemmtune_kernels.values.layout import GATE_INTERLEAVE, alignment_class
from gemmtune_kernels.values.spec import LaunchSpec
from tests import emulator
from tests.client.gates import GATES

TYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "i8": torch.int8,
    "uint8": torch.uint8,
    "int32": torch.int32,
    "int64": torch.int64,
}


class Launch(NamedTuple):
    spec: LaunchSpec
    problem: Problem
    operands: Operands
    stream: int
    pdl: bool
    workspace: int


class FakeGpu:
    def __init__(self, monkeypatch):
        self.device = CATALOGUE["h100"]
        self.stream = 7
        self.capturing = False
        self.computes = True
        self.can_sort = False
        self.gains_from_overlap = True
        self.launches = []
        self.starts = []
        """Of every launch: its kernel, and how soon it may start."""
        self.bindings = 0
        self.refused = set()
        """Specs that `prepare` cannot use."""
        self.waited_for = []
        """Sources that were compiled on the caller's thread."""
        self._compiling = {}
        self._loaded = set()
        torch.set_num_threads(1)  # Its products are tiny, and threads that spin slow them.

        torch_framework = type(arrays.TORCH)
        for owner, name, replacement in (
            (
                devices,
                "gpu_info",
                lambda ordinal=0: devices.GpuInfo(ordinal, "", "", self.device, 0),
            ),
            (devices, "current_ordinal", lambda: 0),
            (driver, "is_capturing", lambda stream: self.capturing),
            (backends, "load", self._prepare),
            (backends, "is_loaded", lambda *what: self._source(*what[:2]) in self._loaded),
            (backends, "compile_later", self._compile_later),
            (AuxiliaryKernel, "is_loaded", lambda kernel, ordinal: kernel.source in self._loaded),
            (AuxiliaryKernel, "load", lambda kernel, ordinal: self._loaded.add(kernel.source)),
            (AuxiliaryKernel, "bind", lambda *what, pdl: self._bind_auxiliary(*what, pdl=pdl)),
            (weight_table, "_upload", lambda to, data, *_: ctypes.memmove(to, data, len(data))),
            (torch_framework, "view", staticmethod(_view)),
            (torch_framework, "stream", lambda _, ordinal: self.stream),
            (torch_framework, "stream_getter", lambda _, ordinal: lambda: self.stream),
            (torch_framework, "empty", staticmethod(_empty)),
        ):
            monkeypatch.setattr(owner, name, replacement)

    def finish_compiling(self, error=None):
        for future in self._compiling.values():
            if not future.done():
                future.set_exception(error) if error else future.set_result(None)

    def _bind_auxiliary(self, kernel, *what, pdl):
        launch = emulator.bind_auxiliary(kernel, *what, pdl)
        name = kernel.source.symbol.partition("_")[0]
        return lambda: (self.starts.append(name + " early" * pdl), launch())

    def _source(self, spec, problem):
        is_library = spec.family == "cublaslt"
        return "cublaslt" if is_library else Context(self.device, problem).plan(spec).source

    def _compile_later(self, spec, problem, device):
        assert not self.capturing, "a compilation was started during capture"
        source = self._source(spec, problem)
        return None if source == "cublaslt" else self._compiling.setdefault(source, Future())

    def _prepare(self, spec, problem, ordinal):
        if spec in self.refused:
            raise InfeasibleSpec("the fake GPU was told to refuse it")
        source = self._source(Context(self.device, problem).adopt(spec), problem)
        if source not in self._loaded:
            assert not self.capturing, "a kernel was loaded during capture"
            compiled = source in self._compiling and self._compiling[source].done()
            if source != "cublaslt" and not compiled:
                self.waited_for.append(source)
            self._loaded.add(source)
        return _Kernel(self, spec, problem)


@dataclass(eq=False)
class _Kernel:
    gpu: FakeGpu
    spec: LaunchSpec
    problem: Problem

    @property
    def workspace_bytes(self):
        return min(self.spec.workspace_bytes, 1 << 16)

    @property
    def can_sort(self):
        return self.gpu.can_sort

    @property
    def gains_from_overlap(self):
        return self.gpu.gains_from_overlap

    mover = PreparedKernel.mover

    def bind(self, operands, stream, workspace, pdl):
        self.gpu.bindings += 1

        def launch():
            self.gpu.launches.append(
                Launch(self.spec, self.problem, operands, stream, pdl, workspace)
            )
            self.gpu.starts.append(_start_of(operands, pdl))
            if operands.choices.positions:
                rows = (operands.a.offsets, operands.a.indices)
                routing.bind_sort(operands.choices, *rows, 0, stream, False)()
                self.gpu.starts.pop()
            ctypes.memset(workspace, 0xFF, self.workspace_bytes)
            if self.gpu.computes:
                _multiply(self.problem, operands)

        return launch


def _start_of(operands, pdl):
    start = " sets up" * operands.sets_up_early
    if pdl:
        start = " with its routing" if operands.routing_is_settled else " early"
    return "sorting " * bool(operands.choices.ids) + "GEMM" + start


def _view(tensor):
    dtype = arrays._name(tensor.dtype)
    return arrays.ArrayView(tensor.data_ptr(), tensor.shape, tensor.stride(), dtype, 0)


def _empty(shape, dtype, ordinal):
    return torch.empty(shape, dtype=arrays.TORCH.dtype(dtype))


def _tensor(address, dtype, shape, strides=(1,)):
    dtype = TYPES[dtype]
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (span * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


def _matrix(param, dtype, order, rows, columns, alignment=1):
    if rows and columns:
        assert alignment_class(param.address, param.stride * TYPES[dtype].itemsize) >= alignment
    strides = (param.stride, 1) if order == "row" else (1, param.stride)
    return _tensor(param.address, dtype, (rows, columns), strides)


def _multiply(p, given):
    assert given.m == p.m
    bounds = _tensor(given.d.offsets, "int32", (p.groups + 1,)).tolist() if p.groups else [0, p.m]
    rows = torch.arange(p.m)
    if p.a_striding == "indexed":
        rows = _tensor(given.a.indices, "int32", (bounds[-1],))
    source_rows = given.a.rows if p.a_striding == "indexed" else p.m
    a = _matrix(given.a, p.a_dtype, p.a_order, source_rows, p.k, p.a_alignment).double()
    if p.a_dtype.bits == 8:
        scales = _tensor(given.u.address, "fp32", (source_rows, -(-p.k // 128)), given.u[1:3])
        a *= scales.repeat_interleave(128, dim=1)[:, : p.k]
    d = _matrix(given.d, p.out_dtype, p.d_order, p.m, p.out_n, p.d_alignment)

    for group in range(len(bounds) - 1):
        mine = slice(bounds[group], bounds[group + 1])
        y = given.alpha * a[rows[mine]] @ _weights(p, given, group).double()
        if p.reads_c:
            y += (
                given.beta
                * _matrix(given.c, p.out_dtype, p.d_order, p.m, p.n, p.d_alignment).double()
            )
        if p.channel_scale:
            y *= _tensor(given.channel_scale, "fp32", ((group + 1) * p.n,))[-p.n :]
        if p.bias:
            y += _tensor(given.bias, p.out_dtype, ((group + 1) * p.n,))[-p.n :]
        if p.activation == "gelu":
            y = torch.nn.functional.gelu(y)
        if p.gated:
            run = GATE_INTERLEAVE if p.gate_up == "interleaved" else p.out_n
            gate, up = y.unflatten(1, (-1, 2, run)).unbind(2)
            y = GATES[p.activation](gate, up).flatten(1)
        d[mine] = y


def _weights(p, given, group):
    b, v = given.b, given.v
    if p.format.packed:
        size = p.format.matrix_bytes(p.weight)
    else:
        size = (b.rows or p.n) * b.stride * p.format.element.bits // 8
    address, stride = b.address + group * size, b.stride
    if p.b_striding == "table":
        address, stride = _tensor(b.address + 16 * group, "int64", (2,)).tolist()
    if p.format.packed:
        fields = (
            {"group_size": p.group_size, "a_dtype": p.format.scale_element(p.a_dtype)}
            if p.group_size
            else {}
        )
        if v.address:
            fields["scales"] = _tensor(v.address + 4 * group * v.group_stride, "fp32", (p.n,))[
                :, None
            ]
        data = _tensor(address, "uint8", (size,))
        return p.format.weight_type(data, p.n, p.k, **fields).dequantise().T
    b = b._replace(address=address, stride=stride)
    matrix = _matrix(b, p.format.element, p.b_order, p.k, p.n, p.b_alignment)
    if not p.format.quantised:
        return matrix
    shape = p.format.scale_shapes(p.weight, p.m).weights[::-1]
    scales = _tensor(v.address + 4 * group * v.group_stride, "fp32", shape, v[1:3])
    return (
        p.format.weight_type(matrix.T, scales, p.scaling, "dynamic", gate_up=p.weight.gate_up)
        .dequantise()
        .T
    )
