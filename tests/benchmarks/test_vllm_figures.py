"""What the vLLM benchmark runs, and what it makes of the times."""

import json
from types import SimpleNamespace

import pytest

from benchmarks.engines import report, tuning
from benchmarks.engines.figures import Facts, Figures, Sample
from benchmarks.engines.schedule import Comparison
from benchmarks.vllm.server import all_cases
from gemmtune_server.workloads import Integration

torch = pytest.importorskip("torch")

CASES = all_cases(32, 24)


def row(sides, *, serving=False):
    text = report.markdown([Comparison(CASES["w4a16"], sides)], serving=serving, usable_bytes=920)
    headings, _, cells, *rest = text.splitlines()
    columns = (line.strip("| ").split(" | ") for line in (headings, cells))
    return dict(zip(*columns, strict=True)), [line for line in rest if line]


def timed(times, **more):
    return Figures(samples={column: [Sample(time)] for column, time in times.items()}, **more)


def test_each_column_is_against_the_fastest_of_stocks_choices():
    stock = timed({"batch 1": 300, "batch 64": 500}, start_s=60, facts=Facts(120, [3, 4]))
    ours = timed({"batch 1": 200, "batch 64": 400}, start_s=70, facts=Facts(128, [3, 4.5]))
    marlin = timed({"batch 1": 250, "batch 64": 900}, failure="it ended")
    cells, notes = row({"stock": stock, "marlin": marlin, "gemmtune": ours})
    assert (cells["batch 1"], cells["batch 64"]) == ("1.250× (250 / 200)", "1.250× (500 / 400)")
    assert cells["prefill"] == "n/a / n/a"
    assert (cells["start-up"], cells["KV cache"]) == ("60 / 70", "99.0%")
    assert cells["logits differ by"] == "10.0%"
    assert cells["against"] == "Marlin, n/a, Machete, n/a, n/a"
    assert notes == ["FAILED: w4a16, marlin: it ended"]

    rates = {"stock": 100, "marlin": 200, "gemmtune": 300}
    sides = {side: timed({"1 at once": rate}) for side, rate in rates.items()}
    assert row(sides, serving=True)[0]["1 at once"] == "1.500× (200 / 300)"


def test_an_engine_that_names_its_kernel_is_believed():
    stock = timed({"batch 1": 300}, facts=Facts(kernel="Triton"))
    cells, _ = row({"stock": stock, "gemmtune": timed({"batch 1": 200})})
    assert cells["against"] == "Triton, n/a, n/a, n/a, n/a"


def test_a_round_in_which_stock_stalled_is_no_speed_up():
    stock = Figures(samples={"1 at once": [Sample(10), Sample(100)]})
    sides = {"stock": stock, "gemmtune": timed({"1 at once": 110})}
    assert row(sides, serving=True)[0]["1 at once"] == "1.100× (100 / 110)"


def test_steps_that_waited_for_the_host_count_only_if_all_did():
    stock = Figures(samples={"batch 1": [Sample(900, True), Sample(800, True), Sample(300)]})
    ours = Figures(samples={"batch 1": [Sample(600, True)]}, facts=Facts(finite=False))
    cells, notes = row({"stock": stock, "gemmtune": ours})
    assert cells["batch 1"] == "0.500× (300 / 600*)"
    assert notes == ["FAILED: w4a16, gemmtune: some logits are not finite"]


@pytest.mark.parametrize("name", CASES)
def test_only_what_the_plug_in_launches_is_tuned(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(CASES[name].config()))
    problems = tuning.timed_problems([tmp_path], Integration.VLLM)
    (gated,) = {each.key for each in problems if each.gated}
    assert f"dtype={CASES[name].format.partition('-')[0]}" in gated
    assert ("concatenated" in gated) == ("w4a16" not in name)
    assert [each.m for each in problems if each.n > 100_000] == [1, 16, 64, 256]
    assert {each.dtype for each in problems if each.n == 128 or each.n > 100_000} == {"bf16"}


def test_random_weights_are_alike_in_size_unbiased_and_repeatable():
    from benchmarks.engines.weights import WEIGHT_STD, randomise

    def layer(**tensors):
        frozen = {name: torch.nn.Parameter(each, False) for name, each in tensors.items()}
        return torch.nn.ParameterDict(frozen)

    def model():
        words, fp8 = torch.zeros(2, 32, 512, dtype=torch.int32), torch.float8_e4m3fn
        layers = {
            "dense": layer(weight=torch.zeros(512, 256)),
            "fp8": layer(weight=torch.zeros(512, 256, dtype=fp8), weight_scale=torch.zeros(512, 1)),
            "experts": layer(
                w2_weight_packed=words,
                w2_weight_scale=torch.zeros(2, 2, 512),
                w2_weight_shape=torch.zeros(2, 2),
                w2_weight_g_idx=torch.ones(2, 256, dtype=torch.int32),
            ),
        }
        randomise(layers := torch.nn.ModuleDict(layers))
        return layers

    first, second = model(), model()
    dense, fp8, experts = first.values()
    codes = torch.stack([experts.w2_weight_packed >> shift & 15 for shift in range(0, 32, 4)])
    int4 = (codes - 8) * experts.w2_weight_scale.mean()
    for values in (dense.weight, fp8.weight.float() * fp8.weight_scale, int4):
        assert values.std() == pytest.approx(WEIGHT_STD, rel=0.05)
        assert values.mean().abs() < WEIGHT_STD / 100
    assert experts.w2_weight_shape.tolist() == [[512, 256]] * 2
    assert experts.w2_weight_g_idx.tolist() == [[0] * 128 + [1] * 128] * 2
    for ours, theirs in zip(first.parameters(), second.parameters(), strict=True):
        assert torch.equal(ours.float(), theirs.float())


@pytest.mark.gpu
def test_a_steps_time_leaves_out_the_host_unless_it_synchronises():
    from benchmarks.vllm.worker_timer import WorkerTimer

    step = SimpleNamespace(num_scheduled_tokens={"a": 1}, total_num_scheduled_tokens=1)
    prefill = SimpleNamespace(num_scheduled_tokens={"a": 9}, total_num_scheduled_tokens=9)
    worker = SimpleNamespace(execute_model=lambda _: None, sample_tokens=lambda action: action())
    with WorkerTimer(worker, requests=1, tokens=1, head_start_ms=160).timing() as samples:
        for each, action in [(step, list), (prefill, list), (step, torch.cuda.synchronize)]:
            worker.execute_model(each)
            worker.sample_tokens(action)
    assert [sample.waited_for_host for sample in samples] == [False, True]
