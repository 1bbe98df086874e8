"""vLLM's kernels as the baseline, with a script for the GPU and plain PyTorch for vLLM."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from gemmtune_kernels import backends
from gemmtune_kernels.backends import environment, vllm
from gemmtune_kernels.backends.cublaslt.backend import DEFAULT_SPEC
from gemmtune_kernels.backends.vllm.integers import Machete
from gemmtune_kernels.backends.vllm.kernel import VllmKernel, torch_type
from gemmtune_kernels.backends.vllm.layer import VllmLayer
from gemmtune_kernels.backends.vllm.marlin import Marlin
from gemmtune_kernels.planning.context import Context
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.problem.tuning import Candidate, Outcome, TuneRequest
from gemmtune_kernels.search.search import tune
from gemmtune_kernels.search.vllm_trial import VllmTrial
from gemmtune_kernels.values.device import CATALOGUE
from gemmtune_kernels.values.errors import CudaError, InfeasibleSpec
from gemmtune_kernels.verify.routing import Routing
from tests.kernels.search.scripted import ScriptedGpu
from tests.kernels.verify.host_memory import HostMemory

PROBLEM = Problem(64, 4096, 4096)
MACHETE, MARLIN = Machete().spec, Marlin().spec
GATED = {"activation": "gated_silu"}
GATHERED = {"a_striding": "indexed", **GATED}
GPT_OSS = {"a_striding": "indexed", "activation": "clamped_swiglu", "bias": True}


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.setattr(vllm, "library", lambda: "vllm9.9")


@pytest.fixture
def gpu():
    """Both of vLLM's kernels beat everything else, and Marlin is the faster."""
    gpu = ScriptedGpu(PROBLEM)
    gpu.library += [MACHETE, MARLIN]
    gpu.times_us |= {MACHETE: 0.6 * gpu.best_us, MARLIN: 0.5 * gpu.best_us}
    return gpu


def search(gpu, **options):
    result = tune(gpu, TuneRequest(problem=PROBLEM, **options))
    return result, {candidate.spec: candidate for candidate in result.candidates}


@pytest.mark.parametrize("options", [{}, {"budget_s": 0}, {"families": ("portable",)}], ids=str)
def test_the_fastest_is_the_baseline_from_the_final_and_nothing_more(gpu, options):
    gpu.slowdown_per_race = 0.2
    result, candidates = search(gpu, incumbent=MARLIN, **options)
    assert result.baseline == gpu.races[-1][MARLIN] == candidates[MARLIN].timing
    assert result.timing.median_us > result.baseline.median_us
    served = {result.spec, *(each.spec for each in result.runners_up)}
    pinnable = {spec for spec, each in candidates.items() if each.outcome is Outcome.FINALIST}
    assert not (served | pinnable) & vllm.KERNELS.keys()


def test_they_do_not_change_who_wins(gpu):
    without = ScriptedGpu(PROBLEM)
    for each in (gpu, without):
        each.times_us[DEFAULT_SPEC] = 1.005 * each.best_us
    assert search(gpu)[0].spec == search(without)[0].spec == DEFAULT_SPEC


@pytest.mark.parametrize("outcome", [Outcome.WRONG, Outcome.FAILED])
def test_one_that_is_rejected_is_recorded_and_the_next_is_the_baseline(gpu, outcome):
    gpu.outcomes[MARLIN, None] = outcome
    result, candidates = search(gpu)
    assert result.baseline == gpu.races[-1][MACHETE]
    assert candidates[MARLIN] == Candidate(MARLIN, outcome, "as scripted")


def test_if_none_is_left_the_usual_baseline_stands(gpu):
    gpu.uncapturable.add(MACHETE)
    result, candidates = search(gpu, crashed=(Candidate(MARLIN, Outcome.FAULTED),))
    assert result.baseline == gpu.races[-1][DEFAULT_SPEC]
    assert (MARLIN, None) not in gpu.checks
    assert candidates[MACHETE].outcome is Outcome.FAILED


@pytest.mark.parametrize(
    ("problem", "card", "names"),
    [
        (Problem(16, 256, 512, "w4a16", **GATED), "h100", "machete marlin"),
        (Problem(16, 256, 512, "w4a16"), "a100", "marlin"),
        (Problem(16, 256, 512, "w4a16", group_size=32), "h100", "marlin"),
        (Problem(16, 256, 576, "w4a16"), "h100", ""),
        (Problem(16, 256, 512, "w4a16", activation="gelu"), "h100", ""),
        (Problem(16, 256, 512, "fp8"), "h100", "cutlass deepgemm"),
        (Problem(16, 256, 512, "fp8", scaling="channel"), "h100", "cutlass"),
        (Problem(16, 256, 512, "fp8", a_dtype="bf16"), "h100", "marlin"),
        (Problem(16, 256, 576, "fp8", a_dtype="bf16"), "h100", ""),
        (Problem(16, 256, 512, "int8"), "h100", "cutlass"),
        (Problem(16, 256, 512, "int8", a_dtype="bf16"), "h100", ""),
        (Problem(16, 256, 512, "w8a16"), "h100", "machete marlin"),
        (Problem(16, 256, 512, "w4a8"), "h100", "cutlass_w4a8"),
        (Problem(16, 256, 512, "w4a8", group_size=512), "h100", ""),
        (Problem(16, 256, 512, "nvfp4", activation="gated_gelu"), "h100", "marlin"),
        (Problem(16, 256, 512, "mxfp4"), "h100", "marlin"),
        (Problem(16, 256, 512, "mxfp4", activation="clamped_swiglu"), "h100", ""),
        (Problem(16, 5760, 2880, "mxfp4", groups=32, **GPT_OSS), "h100", "marlin_experts"),
        (Problem(16, 256, 512, "nvfp4", groups=8), "h100", "marlin_experts"),
        (Problem(16, 256, 512, "int8", groups=8), "h100", "triton_experts"),
        (Problem(16, 256, 512), "h100", ""),
        (Problem(16, 256, 512, **GATED), "h100", "cublas"),
        (Problem(16, 256, 512, "fp16", groups=8, out_dtype="fp32"), "h100", "triton_experts"),
        (Problem(16, 256, 512, "w4a16", groups=8, **GATHERED), "h100", "marlin_experts"),
        (Problem(16, 256, 512, groups=8, b_striding="table"), "h100", ""),
    ],
    ids=str,
)
def test_each_layer_meets_the_kernels_that_vllm_has_for_it(installed, problem, card, names):
    found = [spec.family for spec in vllm.baselines(problem, CATALOGUE[card])]
    assert found == [f"vllm_{name}" for name in names.split()]


def test_nothing_but_a_race_can_reach_them(installed):
    problem = Problem(128, 256, 512, "w4a16")
    assert backends.baseline(problem, CATALOGUE["h100"]) is None
    with pytest.raises(InfeasibleSpec, match="no backend named"):
        Context("h100", problem).adopt(MARLIN)


def test_vllm_renames_the_environment_and_makes_nothing_stale(monkeypatch):
    pytest.importorskip("nvmath", reason="needs a CUDA extra")
    monkeypatch.setattr(vllm, "library", lambda: None)
    before = environment.current_environment()
    assert not vllm.baselines(Problem(16, 256, 512, "w4a16"), CATALOGUE["h100"])
    monkeypatch.setattr(vllm, "library", lambda: "vllm9.9")
    after = environment.current_environment()
    assert after.fingerprints == before.fingerprints
    assert after.name.replace("-vllm9.9", "") == before.name != after.name


class Plain(VllmKernel):
    """Reads its operands as `Weight` and `Tokens` describe them, and rounds as vLLM does."""

    def __init__(self, torch):
        self.torch = torch

    def takes(self, problem, device):
        return True

    def bind(self, problem, tokens):
        p, torch = problem, self.torch

        def scaled(values, scales):
            if scales is None:
                return values.double()
            for axis in (-1, -2):
                scales = scales.repeat_interleave(values.shape[axis] // scales.shape[axis], axis)
            return values.double() * scales.double()

        def gemm(weight):
            a, b, bias = scaled(tokens.data, tokens.scales), weight.data, weight.bias
            if p.format.packed:
                b = torch.stack((b & 15, b >> 4), -1).flatten(-2).double() - 8
            b = scaled(b, weight.scales)
            if p.groups:
                ids = tokens.topk_ids.long()
                product = torch.einsum("tk,tenk->ten", a, b[ids]).flatten(0, 1)
                bias = None if bias is None else bias[ids.flatten()]
            else:
                product = a @ b.T
            product = product.to(torch_type(p.out_dtype))
            return product if bias is None else product + bias

        return gemm


@pytest.fixture
def torch(monkeypatch):
    """With as much of vLLM as a layer itself calls, on the host."""
    torch = pytest.importorskip("torch")

    def silu_and_mul(output, product):
        gate, up = product.chunk(2, dim=1)
        output.copy_(torch.nn.functional.silu(gate) * up)

    monkeypatch.setitem(sys.modules, "vllm._custom_ops", SimpleNamespace())
    monkeypatch.setattr(torch.ops._C, "silu_and_mul", silu_and_mul, raising=False)
    monkeypatch.setattr(VllmLayer, "_on", lambda *_: nullcontext())
    return torch


def verdicts(kernel, problem, spoil=lambda weight: weight):
    trial = VllmTrial(problem, 0, list(Routing), HostMemory())
    layer = VllmLayer(kernel, trial.problem, spoil(trial.weight), trial.batches, copies=2)
    return [trial.judge(batch, layer.launch(batch, 1, 0)) for batch in range(len(Routing))]


@pytest.mark.parametrize(
    "problem",
    [
        Problem(33, 512, 256, bias=True, **GATED),
        Problem(5, 128, 256, "w4a16", bias=True, **GATED),
        Problem(1, 80, 384, "w4a16", group_size=384, a_dtype="fp16"),
        Problem(5, 256, 256, "fp8", **GATED),
        Problem(5, 64, 256, "fp8", scaling="channel", bias=True),
        Problem(5, 64, 256, "fp8", scaling="tensor"),
        Problem(24, 64, 128, groups=64, bias=True, **GATHERED),
        Problem(7, 64, 128, "fp16", groups=4, out_dtype="fp32"),
        Problem(10, 256, 256, "fp8", groups=3, **GATHERED),
        Problem(9, 128, 128, "w4a16", group_size=32, groups=3, bias=True, **GATHERED),
    ],
    ids=str,
)
def test_a_right_kernel_passes_and_one_that_mixes_up_its_rows_does_not(torch, problem):
    assert all(each.ok for each in verdicts(Plain(torch), problem))
    mixed = verdicts(Plain(torch), problem, lambda w: w._replace(data=w.data[..., ::-1, :]))
    assert not any(each.ok for each in mixed)


def test_a_call_that_has_changed_is_an_error_that_names_it(torch, monkeypatch):
    types = SimpleNamespace(scalar_types=SimpleNamespace(uint4b8=None))
    monkeypatch.setitem(sys.modules, "vllm.scalar_type", types)
    with pytest.raises(CudaError, match=r"vLLM failed with AttributeError.*machete_prepack_B"):
        verdicts(Machete(), Problem(5, 128, 256, "w4a16"))
