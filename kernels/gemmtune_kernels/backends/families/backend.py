"""One of our kernel families as a backend."""

from collections.abc import Iterator
from concurrent.futures import Future
from functools import cached_property
from importlib.util import find_spec

from gemmtune_kernels.backends.backend import Backend, Estimate
from gemmtune_kernels.backends.families import all_kernels, kernel_of
from gemmtune_kernels.backends.families.fingerprint import fingerprint
from gemmtune_kernels.backends.families.kernel import Kernel
from gemmtune_kernels.backends.families.planned import PlannedKernel
from gemmtune_kernels.backends.families.planner import Planner
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.runtime import compiler, devices, functions, nvrtc
from gemmtune_kernels.runtime.cubin import Cubin
from gemmtune_kernels.values.device import DeviceClass
from gemmtune_kernels.values.plan import LaunchPlan
from gemmtune_kernels.values.spec import LaunchSpec


class FamilyBackend(Backend):
    def __init__(self, family: type[Kernel]) -> None:
        self.name, self.version, self.layouts = family.family, family.version, family.layouts
        self._family = family

    def missing(self) -> str | None:
        if find_spec("cuda") and find_spec("cuda.bindings"):
            return None
        return "NVRTC is missing: install gemmtune[cuda12] or gemmtune[cuda13]"

    def objections(self, problem: Problem, device: DeviceClass) -> Iterator[str]:
        """If no kernel can run the problem, the one that comes closest says why."""
        planner = Planner(problem, device)
        if all(map(planner.objection, self._kernels)):
            closest = min(self._kernels, key=lambda each: len([*each.objections(problem, device)]))
            yield str(planner.objection(closest))

    def estimates(self, problem: Problem, device: DeviceClass) -> list[Estimate]:
        return Planner(problem, device).candidates(self._kernels)

    def adopt(self, spec: LaunchSpec, problem: Problem, device: DeviceClass) -> LaunchSpec:
        return Planner(problem, device).adopt(spec)

    def library(self) -> str:
        return f"nvrtc{nvrtc.version()}"

    def fingerprint(self) -> str:
        return fingerprint(self._family)

    def compile_later(
        self, spec: LaunchSpec, problem: Problem, device: DeviceClass
    ) -> Future[Cubin]:
        source = kernel_of(spec).plan(spec, problem, device).source
        return compiler.compile_later(source, device.arch)

    def load(self, spec: LaunchSpec, problem: Problem, ordinal: int) -> PlannedKernel:
        kernel = PlannedKernel(_plan(spec, problem, ordinal), spec, ordinal)
        planner = Planner(problem, devices.gpu_info(ordinal).device_class)
        kernel.gains_from_overlap = planner.gains_from_overlap(spec)
        return kernel

    def is_loaded(self, spec: LaunchSpec, problem: Problem, ordinal: int) -> bool:
        return functions.is_loaded(_plan(spec, problem, ordinal).source, ordinal)

    @cached_property
    def _kernels(self) -> list[Kernel]:
        return [kernel for kernel in all_kernels() if kernel.family == self.name]


def _plan(spec: LaunchSpec, problem: Problem, ordinal: int) -> LaunchPlan:
    return kernel_of(spec).plan(spec, problem, devices.gpu_info(ordinal).device_class)
