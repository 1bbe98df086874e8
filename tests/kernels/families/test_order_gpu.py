"""Orders that a single right answer cannot show: of sums, and of dependent launches."""

from dataclasses import replace

import ml_dtypes
import numpy
import pytest

from gemmtune import quantise_activations
from gemmtune_kernels import backends
from gemmtune_kernels.backends.families import kernel_of
from gemmtune_kernels.dispatch.routing import route
from gemmtune_kernels.planning.context import Context
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.runtime.compiler import compile_later
from gemmtune_kernels.runtime.devices import gpu_info
from gemmtune_kernels.verify.trial import Trial
from tests.kernels.launching import launch

pytestmark = pytest.mark.gpu


def unlike_kernels(problem):
    """One kernel of each family, orientation and token tile."""
    context = Context(gpu_info().device_class, problem)
    specs = {}
    for spec, _ in context.candidates():
        kernel = kernel_of(spec)
        specs.setdefault((spec.family, kernel.transposed, kernel.tile_m), spec)
    for spec in specs.values():
        compile_later(context.plan(spec).source, context.device.arch)
    return [backends.load(spec, problem) for spec in specs.values()]


@pytest.mark.parametrize(
    "options",
    [
        {"bias": True, "activation": "gelu"},
        {"dtype": "fp16", "a_alignment": 2},
        {"dtype": "w4a16", "activation": "gated_silu"},
        pytest.param({"dtype": "fp8", "out_dtype": "fp32"}, marks=pytest.mark.hopper),
    ],
    ids=str,
)
def test_a_batch_invariant_row_has_the_same_bits_at_every_m(options):
    problem = Problem(700, 768, 2048, batch_invariant=True, **options)
    trial = Trial(problem)
    guess = backends.load(Context(gpu_info().device_class, problem).estimate(), problem)
    verdict = trial.check(lambda operands: launch(guess, operands))
    assert verdict.ok, verdict
    expected = trial.d.matrix().get()

    for m in (1, 37, 700):
        for kernel in unlike_kernels(problem.with_m(m)):
            trial.d.poison()
            launch(kernel, replace(trial.operands(), m=m))
            assert (trial.d.matrix().get()[:m] == expected[:m]).all(), f"{kernel.spec} at m = {m}"


@pytest.mark.parametrize("dtype", ["bf16", "w4a16"])
@pytest.mark.parametrize("m", [8, 256])
def test_a_chain_of_dependent_launches_reads_only_finished_outputs(m, dtype):
    import cupy

    problem = Problem(m, 2048, 2048, dtype)
    trial, other = Trial(problem), Trial(problem)
    first = trial.operands()
    there, back = (
        replace(first, a=source.operands().d, d=target.operands().d)
        for source, target in ((trial, other), (other, trial))
    )

    def chain(kernel, pdl):
        trial.d.poison()
        other.d.poison()
        workspace = cupy.full(kernel.workspace_bytes, 0xFF, "uint8")  # Each launch has these bytes.
        with cupy.cuda.Stream() as stream:  # In a graph, launches are close enough to overlap.
            stream.begin_capture()
            for operands in (first, there, back, there, back):
                kernel.launch(operands, stream.ptr, workspace.data.ptr, pdl)
            graph = stream.end_capture()
            graph.launch()
            return trial.d.matrix().get()

    for kernel in unlike_kernels(problem):
        assert (chain(kernel, pdl=True) == chain(kernel, pdl=False)).all(), kernel.spec


@pytest.mark.parametrize("m", [8, 256])
def test_a_launch_that_only_sets_up_early_sees_the_weights_that_were_just_written(m):
    import cupy

    problem = Problem(m, 2048, 2048)
    trial, maker = Trial(problem), Trial(problem.with_m(problem.n))
    writer = unlike_kernels(maker.problem)[0]
    operands = replace(trial.operands(), b=maker.operands().d)

    def product(kernel, sets_up_early):
        maker.d.poison()
        workspace = cupy.empty(max(kernel.workspace_bytes, writer.workspace_bytes), "uint8")
        with cupy.cuda.Stream() as stream:
            stream.begin_capture()
            writer.launch(maker.operands(), stream.ptr, workspace.data.ptr)
            early = replace(operands, sets_up_early=sets_up_early)
            kernel.launch(early, stream.ptr, workspace.data.ptr)
            graph = stream.end_capture()
            graph.launch()
            return trial.d.matrix().get()

    for kernel in unlike_kernels(problem):
        assert (product(kernel, True) == product(kernel, False)).all(), kernel.spec


@pytest.mark.parametrize("dtype", ["bf16", "w4a16"])
@pytest.mark.parametrize("m", [8, 256])
def test_a_launch_whose_routing_is_settled_sees_the_newest(m, dtype):
    import cupy

    problem = Problem(m, 1024, 1024, dtype, groups=8)
    trial, other = Trial(problem), Trial(problem)
    given, between = trial.operands(), other.operands().d
    ids = cupy.zeros((m, 1), "int32")

    def chain(kernel, pdl):
        workspace, outputs = cupy.full(kernel.workspace_bytes, 0xFF, "uint8"), []
        with cupy.cuda.Stream() as stream:
            stream.begin_capture()
            routing = route(ids, 8, pdl=pdl)
            tokens, inner, out = (
                each._replace(offsets=routing.offsets.data.ptr)
                for each in (given.a, between, given.d)
            )
            for a, d in ((tokens, inner), (inner, out)):
                operands = replace(given, a=a, d=d, routing_is_settled=d is out)
                kernel.launch(operands, stream.ptr, workspace.data.ptr, pdl)
            graph = stream.end_capture()
            for seed in range(4):
                ids.set(numpy.random.default_rng(seed).integers(8, size=ids.shape, dtype="int32"))
                graph.launch()
                outputs.append(trial.d.matrix().get())
        return numpy.stack(outputs)

    route(ids, 8)  # Loads its kernel, which a capture cannot.
    for kernel in unlike_kernels(problem):
        assert (chain(kernel, pdl=True) == chain(kernel, pdl=False)).all(), kernel.spec


@pytest.mark.hopper
@pytest.mark.parametrize("m", [8, 256])
def test_fp8_kernels_wait_for_the_quantiser(m):
    import cupy

    problem = Problem(m, 2048, 2048, "fp8")
    trial = Trial(problem)
    given = trial.operands()
    x = Trial(Problem(m, 8, 2048)).a.matrix().view(ml_dtypes.bfloat16)

    def product(kernel, pdl):
        workspace = cupy.full(kernel.workspace_bytes, 0xFF, "uint8")
        with cupy.cuda.Stream() as stream:
            stream.begin_capture()
            tokens = quantise_activations(x, "block", pdl=pdl)
            operands = replace(given, a=tokens.matrix_param(), u=tokens.scale_param())
            kernel.launch(operands, stream.ptr, workspace.data.ptr, pdl)
            graph = stream.end_capture()
            tokens.scales.data.memset_async(0xFF, tokens.scales.nbytes)
            graph.launch()
            return trial.d.matrix().get()

    quantise_activations(x, "block")  # Loads its kernel, which a capture cannot.
    for kernel in unlike_kernels(problem):
        assert (product(kernel, pdl=True) == product(kernel, pdl=False)).all(), kernel.spec
