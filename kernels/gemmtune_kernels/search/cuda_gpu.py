"""A real card behind the `Gpu` interface."""

import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import cupy

from gemmtune_kernels import backends
from gemmtune_kernels.backends import vllm
from gemmtune_kernels.backends.environment import current_environment
from gemmtune_kernels.backends.prepared import PreparedKernel
from gemmtune_kernels.backends.vllm.layer import VllmLayer, release_memory
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.problem.tuning import Conditions, Outcome, Timing
from gemmtune_kernels.runtime.devices import gpu_info
from gemmtune_kernels.runtime.driver import translated_errors
from gemmtune_kernels.search.gpu import LaunchListener, Rejected, Testbed, ignore_launch
from gemmtune_kernels.search.vllm_trial import VllmTrial
from gemmtune_kernels.timing.conditions import Monitor
from gemmtune_kernels.timing.criteria import StoppingCriterion
from gemmtune_kernels.timing.measurement import without_drift
from gemmtune_kernels.timing.measurer import Measurer
from gemmtune_kernels.values.arguments import Operands
from gemmtune_kernels.values.errors import (
    CompileError,
    CudaError,
    GpuBusy,
    GpuFault,
    InfeasibleSpec,
    InvalidProblem,
    ProblemTooLarge,
)
from gemmtune_kernels.values.spec import LaunchSpec
from gemmtune_kernels.verify.device_memory import DeviceMemory
from gemmtune_kernels.verify.routing import Routing
from gemmtune_kernels.verify.sizes import least_bytes
from gemmtune_kernels.verify.trial import Trial
from gemmtune_kernels.verify.weights import RandomWeights
from gemmtune_kernels.verify.workspace import GuardedWorkspace

_SEED = 0
_ALPHA = 0.75
"""The key does not say what α is, so a winner must honour any."""
_LARGE_HEAT = 12
_ROUGH_SAMPLE_US = 100.0
"""A large heat is only being thinned, which short samples do as well."""
_REST_S = 0.1
_MOST_REMEMBERED_SPECS = 4096
_SPARE_BYTES = 1 << 30
"""Allocating is slow, so up to this much scratch memory is kept for a layer's next m."""


class CudaGpu:
    """Between problems it keeps the last layer's weights, for that layer's next m."""

    def __init__(self, ordinal: int = 0) -> None:
        self._info = info = gpu_info(ordinal)
        self.ordinal = ordinal
        self.device_class, self.name, self.uuid = info.device_class, info.name, info.uuid
        self.environment = current_environment()
        self.monitor = Monitor(info)
        with self._current():
            self.stream = cupy.cuda.Stream(non_blocking=True)
        self._layer: RandomWeights | None = None
        self._compiled_ahead: set[Hashable] = set()

    def self_test(self) -> None:
        problem = Problem(64, 64, 64)
        spec = backends.baseline(problem, self.device_class)
        assert spec, "every card has a baseline for a plain GEMM"
        with self.testbed(problem, ignore_launch) as testbed:
            try:
                testbed.check(spec)
            except Rejected as error:
                raise CudaError(f"{self.name} fails on a small GEMM: {error}") from error

    def compile_ahead(self, problem: Problem, specs: Sequence[LaunchSpec]) -> None:
        """A spec is asked for once for all of a layer's m, since even asking takes time."""
        if len(self._compiled_ahead) > _MOST_REMEMBERED_SPECS:
            self._compiled_ahead.clear()
        for spec in specs:
            code = (problem.key, spec.family, spec.params, spec.split_k, spec.stages)
            if code not in self._compiled_ahead:
                self._compiled_ahead.add(code)
                if not backends.is_loaded(spec, problem, self.ordinal):
                    backends.compile_later(spec, problem, self.device_class)

    @contextmanager
    def testbed(self, problem: Problem, on_launch: LaunchListener) -> Iterator[Testbed]:
        needed_bytes, total_bytes = least_bytes(problem), self._info.total_bytes
        if needed_bytes > total_bytes:
            raise ProblemTooLarge(
                f"tuning {problem} takes over {needed_bytes / 2**30:,.0f} GiB, "
                f"and {self.name} has {total_bytes / 2**30:.0f} GiB"
            )
        with self._current():
            testbed = _CudaTestbed(self, problem, on_launch)
            try:
                yield testbed
            except GpuBusy:
                self.forget_weights()
                raise
            finally:
                testbed.close()
                pool = cupy.get_default_memory_pool()
                if self._layer is None or pool.free_bytes() > _SPARE_BYTES:
                    pool.free_all_blocks()

    def load(self, problem: Problem, spec: LaunchSpec) -> PreparedKernel:
        return backends.load(spec, problem, self.ordinal)

    def weights_for(self, problem: Problem) -> RandomWeights:
        if self._layer is None or self._layer.key != problem.key:
            self.forget_weights()
            cupy.get_default_memory_pool().free_all_blocks()
            self._layer = RandomWeights(problem, _SEED, DeviceMemory())
        return self._layer

    def forget_weights(self) -> None:
        self._layer = None

    @contextmanager
    def _current(self) -> Iterator[None]:
        with translated_errors(), cupy.cuda.Device(self.ordinal):
            yield


class _CudaTestbed:
    def __init__(self, gpu: CudaGpu, problem: Problem, on_launch: LaunchListener) -> None:
        self._gpu, self._problem, self._on_launch = gpu, problem, on_launch
        self._kernels: dict[LaunchSpec, PreparedKernel] = {}
        self._vllm_layers: dict[LaunchSpec, VllmLayer] = {}
        self._routings = list(Routing) if problem.groups else [Routing.EVEN]
        """A grouped problem is raced on each routing in turn, within every sample."""
        self._trials: list[Trial] = []
        self._side_trial: Trial | None = None
        self._raced_at_s = time.perf_counter()

    def suggestions(self) -> Sequence[LaunchSpec]:
        gpu, problem = self._gpu, self._problem
        suggested = [
            spec
            for backend in backends.all_backends()
            if not backend.missing() and not backend.why_not(problem, gpu.device_class)
            for spec in backend.suggestions(problem, gpu.ordinal)
        ]
        return [*suggested, *vllm.baselines(problem, gpu.device_class)]

    def check(self, spec: LaunchSpec, m: int | None = None) -> float:
        try:
            if spec in vllm.KERNELS:
                return self._check_vllm(spec)
            if m is not None:
                trial = self._awkward_trial(m)
                kernel = self._gpu.load(trial.problem, spec)
                return self._verify(spec, kernel, trial)
            trials = self._race_trials()  # First, since a compilation may still be under way.
            kernel = self._kernels[spec] = self._gpu.load(self._problem, spec)
            return max(self._verify(spec, kernel, trial) for trial in trials)
        except (GpuFault, GpuBusy):
            raise
        except (InfeasibleSpec, InvalidProblem, CompileError, CudaError) as error:
            self._on_launch(None)
            outcome = Outcome.INFEASIBLE if isinstance(error, InfeasibleSpec) else Outcome.FAILED
            raise Rejected(outcome, str(error)) from error

    def race(
        self, specs: Sequence[LaunchSpec], criterion: StoppingCriterion
    ) -> dict[LaunchSpec, Timing]:
        trials = self._race_trials()
        turns = [(batch, copy) for batch, each in enumerate(trials) for copy in range(each.copies)]
        rotation = [
            replace(trials[batch].operands(copy), alpha=1.0)  # Another α may cost a pass.
            for batch, copy in turns
        ]
        kernels = {spec: self._kernels[spec] for spec in specs if spec not in self._vllm_layers}
        workspace_bytes = max((kernel.workspace_bytes for kernel in kernels.values()), default=0)
        workspace = GuardedWorkspace(DeviceMemory(), workspace_bytes)

        def launch(spec: LaunchSpec, turn: int, stream: int) -> None:
            if spec in kernels:
                kernels[spec].launch(rotation[turn], stream, workspace.address)
            else:
                self._vllm_layers[spec].launch(*turns[turn], stream)

        rough = len(specs) > _LARGE_HEAT
        measurer = Measurer(criterion, sample_us=_ROUGH_SAMPLE_US) if rough else Measurer(criterion)
        measurements = measurer.measure(specs, launch, self._gpu.stream, copies=len(rotation))
        self._raced_at_s = time.perf_counter()
        timed = {s: each for s, each in zip(specs, measurements, strict=True) if not each.failure}
        steady = without_drift(list(timed.values()))
        return {spec: each.timing for spec, each in zip(timed, steady, strict=True)}

    def rest(self) -> bool:
        """Verifying draws little power, so the time since the last race counts."""
        time.sleep(max(self._raced_at_s + _REST_S - time.perf_counter(), 0))
        return True

    def conditions(self) -> Conditions:
        return self._gpu.monitor.read()

    def close(self) -> None:
        self._trials, self._side_trial = [], None
        self._vllm_layers = {}
        if vllm.library():
            release_memory()

    def _verify(self, spec: LaunchSpec, kernel: PreparedKernel, trial: Trial) -> float:
        stream = self._gpu.stream
        workspace = GuardedWorkspace(DeviceMemory(), kernel.workspace_bytes)

        def launch_alone(operands: Operands) -> None:
            self._on_launch(spec)
            with translated_errors():
                kernel.launch(operands, stream.ptr, workspace.address)
                stream.synchronize()
            self._on_launch(None)

        verdict = trial.check(launch_alone)
        if reason := verdict.reason or workspace.misuse():
            # It may have written anywhere, and the next candidate is not to blame.
            self._trials, self._side_trial = [], None
            self._gpu.forget_weights()
            raise Rejected(Outcome.WRONG, reason)
        return verdict.error

    def _check_vllm(self, spec: LaunchSpec) -> float:
        memory, stream = DeviceMemory(), self._gpu.stream.ptr
        copies = max(trial.copies for trial in self._race_trials())
        self._side_trial = None  # Makes room.
        try:
            with translated_errors():
                trial = VllmTrial(self._problem, _SEED, self._routings, memory)
                kernel = vllm.KERNELS[spec]
                layer = VllmLayer(kernel, trial.problem, trial.weight, trial.batches, copies)
                memory.synchronize()
                outputs = [layer.launch(batch, 0, stream) for batch in range(len(trial.batches))]
        except GpuBusy as error:
            raise Rejected(Outcome.FAILED, f"there is no room for its weights: {error}") from error
        finally:
            # A launch may compile for minutes, so only the wait for it is held to a time limit.
            self._on_launch(spec)
            with translated_errors():
                memory.synchronize()
            self._on_launch(None)
        verdicts = [trial.judge(batch, output) for batch, output in enumerate(outputs)]
        if reason := next((verdict.reason for verdict in verdicts if verdict.reason), ""):
            raise Rejected(Outcome.WRONG, reason)
        self._vllm_layers[spec] = layer
        return max(verdict.error for verdict in verdicts)

    def _race_trials(self) -> list[Trial]:
        if not self._trials:
            layer = self._gpu.weights_for(self._problem)
            self._trials = [
                Trial(self._problem, _SEED, alpha=_ALPHA, routing=routing, weights=layer)
                for routing in self._routings
            ]
        return self._trials

    def _awkward_trial(self, m: int) -> Trial:
        """Everything else that the key allows: padded strides, and C in D's place."""
        if self._side_trial is None or self._side_trial.problem.m != m:
            self._side_trial = None  # Frees its memory first.
            self._side_trial = Trial(
                self._problem.with_m(m),
                seed=m,
                routing=Routing.SKEWED,
                padded=True,
                in_place=True,
                weights=self._gpu.weights_for(self._problem),
            )
        return self._side_trial
