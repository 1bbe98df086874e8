"""Tune a GEMM once, and launch the fastest verified kernel on every GPU.

    client = gemmtune.Client("localhost:50051")
    problem = gemmtune.Problem(m=16, n=4096, k=4096, dtype="bf16")
    client.tune([problem]).wait()
    layer = client.prepare(w)
    y = layer(x)

Importing this package loads neither CUDA, NumPy nor PyTorch: each is loaded by the first call that
needs it. `gemmtune.torch` holds the layer that takes `nn.Linear`'s place.
"""

from gemmtune._client import Client
from gemmtune._errors import (
    InvalidOption,
    InvalidRequest,
    NoWorker,
    ServiceError,
    ServiceUnavailable,
)
from gemmtune._launching import quantise_activations
from gemmtune._service.job import Job
from gemmtune._service.service import Tls
from gemmtune._table.replays import ReplayCounter
from gemmtune._table.usage import Stats
from gemmtune.protocol.answer import Answer, Source
from gemmtune.protocol.snapshot import SnapshotError
from gemmtune_kernels.backends.backend import Backend, Estimate
from gemmtune_kernels.backends.prepared import PreparedKernel
from gemmtune_kernels.checkpoints.folder import load_checkpoint
from gemmtune_kernels.checkpoints.integer_tensors import (
    from_awq,
    from_compressed_tensors,
    from_gptq,
)
from gemmtune_kernels.checkpoints.layer import load_weight
from gemmtune_kernels.checkpoints.scaled_tensors import from_fp8
from gemmtune_kernels.dispatch.experts import Experts
from gemmtune_kernels.dispatch.layer import Layer
from gemmtune_kernels.dispatch.weight_table import WeightTable
from gemmtune_kernels.formats.dense import DenseWeight
from gemmtune_kernels.formats.format import Format, WeightDesc
from gemmtune_kernels.formats.fp8 import Fp8Weight
from gemmtune_kernels.formats.fp8_activations import Fp8Activations
from gemmtune_kernels.formats.gating import fold_column_order, interleave_gate_up
from gemmtune_kernels.formats.int8 import Int8Weight
from gemmtune_kernels.formats.mxfp4 import Mxfp4Weight
from gemmtune_kernels.formats.nvfp4 import Nvfp4Weight
from gemmtune_kernels.formats.scaled import Tokens
from gemmtune_kernels.formats.scales import ScaleGrid
from gemmtune_kernels.formats.w4a8 import W4A8Weight
from gemmtune_kernels.formats.w4a16 import Int4Weight
from gemmtune_kernels.formats.w8a16 import W8A16Weight
from gemmtune_kernels.formats.weight import ActivationScheme, QuantisedWeight
from gemmtune_kernels.formats.workbench import workbench
from gemmtune_kernels.planning.context import Context, Limits
from gemmtune_kernels.planning.thread_map import ThreadMap
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.timing.criteria import (
    AnyOf,
    ConfidenceInterval,
    IterationCount,
    StoppingCriterion,
    TimeBudget,
)
from gemmtune_kernels.timing.measurement import Measurement
from gemmtune_kernels.timing.measurer import Measurer
from gemmtune_kernels.timing.timer import CudaTimer
from gemmtune_kernels.values.arguments import MatrixParam, Operands, ScaleParam
from gemmtune_kernels.values.device import DeviceClass
from gemmtune_kernels.values.dtypes import Element
from gemmtune_kernels.values.errors import (
    CompileError,
    CudaError,
    GemmtuneError,
    GpuBusy,
    GpuFault,
    InfeasibleSpec,
    InvalidProblem,
    KernelNotReady,
    NoGpu,
    UnknownDevice,
)
from gemmtune_kernels.values.layout import (
    Activation,
    GateUp,
    MatrixLayout,
    Operation,
    Order,
    Scaling,
)
from gemmtune_kernels.values.spec import LaunchSpec

__all__ = [
    "Activation",
    "ActivationScheme",
    "Answer",
    "AnyOf",
    "Backend",
    "Client",
    "CompileError",
    "ConfidenceInterval",
    "Context",
    "CudaError",
    "CudaTimer",
    "DenseWeight",
    "DeviceClass",
    "Element",
    "Estimate",
    "Experts",
    "Format",
    "Fp8Activations",
    "Fp8Weight",
    "GateUp",
    "GemmtuneError",
    "GpuBusy",
    "GpuFault",
    "InfeasibleSpec",
    "Int4Weight",
    "Int8Weight",
    "InvalidOption",
    "InvalidProblem",
    "InvalidRequest",
    "IterationCount",
    "Job",
    "KernelNotReady",
    "LaunchSpec",
    "Layer",
    "Limits",
    "MatrixLayout",
    "MatrixParam",
    "Measurement",
    "Measurer",
    "Mxfp4Weight",
    "NoGpu",
    "NoWorker",
    "Nvfp4Weight",
    "Operands",
    "Operation",
    "Order",
    "PreparedKernel",
    "Problem",
    "QuantisedWeight",
    "ReplayCounter",
    "ScaleGrid",
    "ScaleParam",
    "Scaling",
    "ServiceError",
    "ServiceUnavailable",
    "SnapshotError",
    "Source",
    "Stats",
    "StoppingCriterion",
    "ThreadMap",
    "TimeBudget",
    "Tls",
    "Tokens",
    "UnknownDevice",
    "W4A8Weight",
    "W8A16Weight",
    "WeightDesc",
    "WeightTable",
    "fold_column_order",
    "from_awq",
    "from_compressed_tensors",
    "from_fp8",
    "from_gptq",
    "interleave_gate_up",
    "load_checkpoint",
    "load_weight",
    "quantise_activations",
    "workbench",
]
