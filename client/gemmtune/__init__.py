"""Tune a GEMM once, and launch the fastest verified kernel on every GPU.

    client = gemmtune.Client("localhost:50051")
    problem = gemmtune.Problem(m=16, n=4096, k=4096, dtype="bf16")
    client.tune([problem]).wait()
    y = client.linear(x, w)

Importing this package loads neither CUDA, NumPy nor PyTorch: each is loaded by the first call that
needs it. `gemmtune.torch` holds the PyTorch op and layers.
"""

from gemmtune._answer import Answer, Source
from gemmtune._client import Client
from gemmtune._errors import (
    InvalidOption,
    InvalidRequest,
    KernelNotReady,
    ServiceError,
    ServiceUnavailable,
    SnapshotError,
)
from gemmtune._job import Job
from gemmtune._service import Tls
from gemmtune._usage import Stats
from gemmtune._weight_table import WeightTable
from gemmtune_kernels.context import Context, Limits
from gemmtune_kernels.dtypes import Element
from gemmtune_kernels.errors import (
    CompileError,
    CudaError,
    GemmtuneError,
    GpuBusy,
    GpuFault,
    InfeasibleSpec,
    InvalidProblem,
    NoGpu,
    UnknownDevice,
)
from gemmtune_kernels.layout import Activation, MatrixLayout, Operation, Order, Scaling
from gemmtune_kernels.measure.criteria import (
    AnyOf,
    ConfidenceInterval,
    IterationCount,
    StoppingCriterion,
    TimeBudget,
)
from gemmtune_kernels.measure.measurement import Measurement
from gemmtune_kernels.measure.measurer import Measurer
from gemmtune_kernels.measure.timer import CudaTimer
from gemmtune_kernels.problem import Problem
from gemmtune_kernels.spec import LaunchSpec
from gemmtune_kernels.thread_map import ThreadMap
from gemmtune_kernels.weights import (
    Fp8Activations,
    Fp8Weight,
    Int4Weight,
    QuantisedWeight,
    from_awq,
    from_compressed_tensors,
    from_fp8,
    from_gptq,
    interleave_gate_up,
    quantise_activations,
)

__all__ = [
    "Activation",
    "Answer",
    "AnyOf",
    "Client",
    "CompileError",
    "ConfidenceInterval",
    "Context",
    "CudaError",
    "CudaTimer",
    "Element",
    "Fp8Activations",
    "Fp8Weight",
    "GemmtuneError",
    "GpuBusy",
    "GpuFault",
    "InfeasibleSpec",
    "Int4Weight",
    "InvalidOption",
    "InvalidProblem",
    "InvalidRequest",
    "IterationCount",
    "Job",
    "KernelNotReady",
    "LaunchSpec",
    "Limits",
    "MatrixLayout",
    "Measurement",
    "Measurer",
    "NoGpu",
    "Operation",
    "Order",
    "Problem",
    "QuantisedWeight",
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
    "UnknownDevice",
    "WeightTable",
    "from_awq",
    "from_compressed_tensors",
    "from_fp8",
    "from_gptq",
    "interleave_gate_up",
    "quantise_activations",
]
