"""What a kernel family must say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cached_property, lru_cache
from typing import ClassVar, NamedTuple, Self

from gemmtune_kernels.backends.families.cost import Work
from gemmtune_kernels.backends.families.mainloops import LAYOUTS, mainloop_of
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.device import DeviceClass
from gemmtune_kernels.values.dtypes import Element
from gemmtune_kernels.values.layout import (
    MAX_ALIGNMENT_BYTES,
    Activation,
    GateUp,
    Striding,
)
from gemmtune_kernels.values.plan import KernelSource, LaunchPlan
from gemmtune_kernels.values.rounding import round_up
from gemmtune_kernels.values.spec import LaunchSpec


class Setting(NamedTuple):
    """How a kernel is fitted to k and to shared memory."""

    split_k: int = 1
    stages: int = 0


@dataclass(frozen=True)
class Kernel(ABC):
    """A family is a subclass, and a kernel an instance: its integer fields are the spec's params.

    `tile_m` always counts tokens and `tile_n` weight rows, whichever way round a kernel works.
    """

    family: ClassVar[str]
    version: ClassVar[int]
    """Raised when a stored spec would no longer mean the same launch."""
    file: ClassVar[str]
    """The CUDA source, whose entry point is named after the family."""
    layouts: ClassVar[tuple[str, ...]] = LAYOUTS
    """The weight layouts that it reads."""

    tile_m: int
    tile_n: int

    @classmethod
    @abstractmethod
    def variants(cls) -> Sequence[Self]:
        """Every kernel of the family. A spec that names any other is refused."""

    @abstractmethod
    def objections(self, problem: Problem, device: DeviceClass) -> Iterator[str]:
        """Each reason why this kernel cannot run the problem."""

    @abstractmethod
    def settings(self, problem: Problem, device: DeviceClass) -> Iterator[Setting]:
        """Every setting that the kernel may be launched with. They do not depend on m."""

    @abstractmethod
    def work(self, setting: Setting, problem: Problem, device: DeviceClass) -> Work:
        """What a launch has to do, for the cost model."""

    @abstractmethod
    def plan(self, spec: LaunchSpec, problem: Problem, device: DeviceClass) -> LaunchPlan: ...

    def workspace_bytes(self, setting: Setting, problem: Problem, device: DeviceClass) -> int:
        """Counters included. It never shrinks as m grows."""
        return 0

    def reduction_order(self, setting: Setting) -> str | None:
        """Launches that give the same name here sum in the same order, and so to the same bits."""
        return None

    def gains_from_overlap(self, setting: Setting, problem: Problem, device: DeviceClass) -> bool:
        """Whether to start beside a large kernel, on whichever SMs that one leaves first.

        A kernel for any architecture mostly loses by that behind those of the Hopper families.
        """
        return not device.has_wgmma

    @property
    def transposed(self) -> bool:
        """Whether the weights are the matrix instruction's first operand."""
        return False

    @cached_property
    def params(self) -> tuple[tuple[str, int], ...]:
        """Defaults are left out, so a field added later leaves stored specs as they are."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return tuple(sorted((f.name, int(value)) for f, value in values if value != f.default))

    def spec(self, setting: Setting, workspace_bytes: int = 0, swizzle: int = 0) -> LaunchSpec:
        return LaunchSpec(
            self.family,
            self.version,
            self.params,
            split_k=setting.split_k,
            swizzle=swizzle,
            stages=setting.stages,
            workspace_bytes=workspace_bytes,
        )

    def source(self, problem: Problem, **more_defines: int) -> KernelSource:
        """Each field, and each of `more_defines`, becomes a macro in upper case."""
        values = {"preloads_row_scales": False} | self._field_values | more_defines
        own = {name.upper(): int(value) for name, value in values.items()}
        defines = tuple(sorted((problem_defines(problem) | own).items()))
        return KernelSource(self.file, self.family, defines)

    @cached_property
    def _field_values(self) -> dict[str, int]:
        return asdict(self)

    def __str__(self) -> str:
        return str(self.spec(Setting()))


def blocks_that_fit(threads: int, registers_per_thread: int) -> int:
    """On one SM, each quarter of which has 16,384 registers and holds whole warps."""
    warps_per_quarter = 16384 // (32 * round_up(registers_per_thread, 8))
    return 4 * warps_per_quarter // (threads // 32)


def linear_layer_objections(problem: Problem) -> Iterator[str]:
    """For kernels that read both operands along k, 16 bytes at a time."""
    if problem.batch > 1:
        yield "it takes no strided batches"
    if not problem.linear_orders:
        yield "it needs row-major A and D, and B stored [n, k]"
    if min(problem.a_alignment, problem.b_alignment) < MAX_ALIGNMENT_BYTES:
        yield "it needs the rows of A and B aligned to 16 bytes"


def concatenated(problem: Problem) -> bool:
    """Whether the weight is [gate; up], whose rows a kernel interleaves as it reads them."""
    return problem.gate_up is GateUp.CONCATENATED


@lru_cache(maxsize=256)
def problem_defines(problem: Problem) -> dict[str, int]:
    """The macros that `cuda/problem.cuh` reads. Sizes are not among them."""
    elements = list(Element)
    a_striding = {Striding.FLAT: 0, Striding.INDEXED: 2}.get(problem.a_striding, 1)
    defines = {
        "A_TYPE": elements.index(problem.a_dtype),
        "B_TYPE": elements.index(problem.format.element),
        "D_TYPE": elements.index(problem.out_dtype),
        "A_ROW_MAJOR": problem.a_order == "row",
        "B_ROW_MAJOR": problem.b_order == "row",
        "D_ROW_MAJOR": problem.d_order == "row",
        "A_ALIGNMENT": problem.a_alignment,
        "B_ALIGNMENT": problem.b_alignment,
        "D_ALIGNMENT": problem.d_alignment,
        "A_STRIDING": a_striding,
        "A_TABLE": problem.a_striding is Striding.TABLE,
        "B_TABLE": problem.b_striding is Striding.TABLE,
        "BIAS": problem.bias,
        "CHANNEL_SCALE": problem.channel_scale,
        "READS_C": problem.reads_c,
        "CONCATENATED": concatenated(problem),
        "ACTIVATION": list(Activation).index(problem.activation),
    }
    defines |= mainloop_of(problem).defines(problem)
    return {name: int(value) for name, value in defines.items()}
