"""What the servers' plug-ins share, with no server installed."""

import pickle
import subprocess
import sys
from dataclasses import replace

import pytest

import gemmtune
from gemmtune_kernels.dispatch.preparation import problem_of
from gemmtune_kernels.runtime.cache import own_results_path
from gemmtune_kernels.values.device import CATALOGUE
from gemmtune_kernels.values.dtypes import Element
from gemmtune_kernels.values.layout import Activation
from gemmtune_server.store.results import record_result
from tests.client.tensors import (
    assert_close,
    fp8,
    int4,
    product,
    random,
    reordered,
    torch,
    weights,
)
from tests.client.test_reporting import rows
from tests.server.samples import (
    OLD,
    PROBLEM,
    eventually,
    portable_specs,
    record,
    timing,
    tune_result,
)

pytest.importorskip("gemmtune._engines.takeover")

from gemmtune._engines import repacking
from gemmtune._engines.gates import Gate, find_gates
from gemmtune._engines.graphs import count_replays
from gemmtune._engines.modules import take_linear
from gemmtune._engines.results import Ranks, agreed_results
from gemmtune._engines.servers import VLLM
from gemmtune._engines.takeover import DRAFTER, Batches, Takeover

nn = torch.nn
H100 = CATALOGUE["h100"]
SILU = Activation.GATED_SILU
ALONE = Ranks(is_first=True, broadcast=lambda value: value)


@pytest.fixture(autouse=True)
def own_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMTUNE_CACHE_DIR", str(tmp_path / "cache"))


def take(weight, batches=Batches((1, 4), 40), name="layer", bias=None):  # noqa: B008
    takeover, taken = Takeover(VLLM, agreed_results(H100, ALONE), 0), []
    takeover.attempt(
        name,
        lambda: taken.append(takeover.linear(name, weight, bias, None, torch.bfloat16, batches)),
    )
    return takeover, taken[0] if taken else None


def test_a_plug_in_that_is_off_imports_nothing():
    script = (
        "import sys; before = set(sys.modules); import gemmtune_plugins; gemmtune_plugins.vllm(); "
        "gemmtune_plugins.sglang(); print(sorted(set(sys.modules) - before))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == "['gemmtune_plugins']"


def test_every_rank_holds_the_first_ones_table_though_the_service_has_moved_on(server, monkeypatch):
    monkeypatch.setenv("GEMMTUNE_SERVER", server.address)
    first_spec, later_spec = portable_specs()[:2]
    record(server.database, spec=first_spec, time_us=10.0)
    with gemmtune.Client(server.address, device="h100", cache_dir=False) as watcher:
        eventually(lambda: watcher.best(PROBLEM).spec == first_spec)
        sent = []
        first = agreed_results(H100, Ranks(True, lambda value: sent.append(pickle.dumps(value))))
        record(server.database, spec=later_spec, time_us=5.0)
        eventually(lambda: watcher.best(PROBLEM).spec == later_spec)
    second = agreed_results(H100, Ranks(False, lambda _: pickle.loads(sent[0])))
    for client, origin in (first, second):
        with client:
            client.sync()
            assert (client.lookup(PROBLEM).spec, origin) == (first_spec, first.origin)
    assert first.client.digest() == second.client.digest()


def test_a_service_that_is_down_stops_nothing(server, monkeypatch):
    monkeypatch.setenv("GEMMTUNE_SERVER", server.address)
    server.stop()
    client, origin = agreed_results(H100, ALONE)
    with client:
        assert client.lookup(PROBLEM).source == "estimated"
    assert "no results (from the cache, since" in origin


@pytest.mark.parametrize(("value", "is_plain"), [("True", False), ("yes", False), ("Off", True)])
def test_tls_is_switched_as_the_commands_switch_it(server, monkeypatch, value, is_plain):
    monkeypatch.setenv("GEMMTUNE_SERVER", server.address)
    monkeypatch.setenv("GEMMTUNE_TLS", value)
    client, origin = agreed_results(H100, ALONE)
    client.close()
    assert ("from the cache" not in origin) == is_plain


def test_without_a_service_the_machines_own_results_are_read(server, connect):
    assert "gemmtune tune MODEL" in agreed_results(H100, ALONE).origin
    record(server.database)
    own_results_path().parent.mkdir(parents=True, exist_ok=True)
    eventually(lambda: connect().export_snapshot(own_results_path()))
    assert agreed_results(H100, ALONE).client.lookup(PROBLEM).source == "measured"
    client, origin = agreed_results(CATALOGUE["h200"], ALONE)
    assert (client.lookup(PROBLEM).source, H100.name in origin) == ("estimated", True)


def test_a_snapshot_that_was_asked_for_must_be_there(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMTUNE_SNAPSHOT", str(tmp_path / "missing.json"))
    with pytest.raises(gemmtune.SnapshotError, match=r"missing\.json"):
        agreed_results(H100, ALONE)


@pytest.mark.parametrize(
    "quantise",
    [gemmtune.DenseWeight, int4, fp8, lambda w: fp8(w, scaling="tensor")],
    ids=["bf16", "w4a16", "fp8 block", "fp8 tensor"],
)
def test_no_request_waits_for_a_compiler_or_loads_a_kernel(fake_gpu, quantise):
    w, fake_gpu.computes = quantise(weights(256, 512)), False
    takeover, linear = take(w, Batches((1, 2, 8, 40), 300))
    takeover.finish()
    loaded = set(fake_gpu._loaded), len(fake_gpu._compiling)
    for m in (*range(1, 70), 131, 255, 299, 300, 5000):
        linear(random(m, 512), w.data, None)
    assert (fake_gpu._loaded, len(fake_gpu._compiling)) == loaded


def test_a_layer_compiles_to_one_graph_for_any_batch(fake_gpu):
    torch.compiler.reset()
    w, bias, graphs = fp8(weights(64, 256), scaling="channel"), random(64), []
    _, linear = take(w, bias=bias)
    compiled = torch.compile(
        lambda x: linear(x, w.data, bias),
        fullgraph=True,
        dynamic=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    for x in (random(5, 256), random(9, 256)):
        assert_close(compiled(x), product(x, w) + bias, 2**-3)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "quantise",
    [
        gemmtune.W4A8Weight.quantise,
        gemmtune.W8A16Weight.quantise,
        gemmtune.Int8Weight.quantise,
        lambda w: gemmtune.Fp8Weight.quantise(w, activations="unquantised"),
    ],
    ids=["w4a8", "w8a16", "int8", "fp8 weights alone"],
)
def test_a_format_that_the_cost_model_has_not_seen_is_taken_once_it_is_tuned(
    fake_gpu, server, monkeypatch, quantise
):
    w = quantise(weights(64, 256))
    takeover, linear = take(w)
    assert linear is None
    shape, _, advice = takeover.report.left["layer"].partition(" needs ")
    assert advice == "`gemmtune tune MODEL --for vllm` first"

    monkeypatch.setenv("GEMMTUNE_SERVER", server.address)
    with gemmtune.Client(server.address, device="h100", cache_dir=False) as watcher:
        problem = problem_of(watcher.prepare(w), Element.BF16).with_m(4)
        assert shape == str(problem.with_m(1))
        result = replace(tune_result(), problem=problem, spec=watcher.lookup(problem).spec)
        with server.database.write() as connection:
            record_result(connection, H100, OLD, result, worker_id="worker-1")
        eventually(lambda: watcher.best(problem).time_us)
    takeover, linear = take(w)
    takeover._client.close()
    assert list(takeover.report.taken) == ["layer"]


@pytest.mark.parametrize("kind", [gemmtune.Nvfp4Weight, gemmtune.Mxfp4Weight])
def test_fp4_is_taken_before_it_is_tuned(fake_gpu, kind):
    takeover, _ = take(kind.quantise(weights(64, 256)))
    assert (list(takeover.report.taken), takeover.report.left) == (["layer"], {})


def test_a_service_hears_of_the_problems_that_keep_a_layer_from_being_taken(
    fake_gpu, server, monkeypatch
):
    monkeypatch.setenv("GEMMTUNE_SERVER", server.address)
    takeover, linear = take(gemmtune.W8A16Weight.quantise(weights(64, 256)), Batches((4,), 4))
    takeover.finish()
    takeover._client.close()
    assert linear is None
    missed = "SELECT problem_key, m FROM usage WHERE source = 'estimated' AND lookups > 0"
    wanted = {("n=64 k=256 dtype=w8a16", m) for m in (1, 2, 3, 4)}
    eventually(lambda: set(rows(server, missed)) == wanted)


def test_mxfp4_in_an_fp16_model_is_left(fake_gpu):
    takeover, w = Takeover(VLLM, agreed_results(H100, ALONE), 0), weights(64, 256)
    layer = ("layer", gemmtune.Mxfp4Weight.quantise(w), None, None, torch.float16, Batches((), 4))
    takeover.attempt("layer", lambda: takeover.linear(*layer))
    assert "fp16" in takeover.report.left["layer"]


def test_experts_packed_in_slices_are_those_packed_at_once(monkeypatch):
    codes = repacking.Codes(torch.randint(256, (5, 128, 64), dtype=torch.uint8), repacking.K_AXIS)
    scales, global_scales = (
        (1 + torch.rand(5, 128, 8)).to(torch.float8_e4m3fn),
        1 + torch.rand(5, 2),
    )
    at_once = repacking.nvfp4_weight(codes, scales, global_scales, [64, 64], gated=True)
    monkeypatch.setattr(repacking, "_WEIGHTS_AT_A_TIME", 2 * 128 * 128)
    sliced = repacking.nvfp4_weight(codes, scales, global_scales, [64, 64], gated=True)
    assert sliced.header() == at_once.header()
    assert torch.equal(sliced.dequantise(), at_once.dequantise())


@pytest.mark.parametrize("unloaded", [0.0, torch.finfo(torch.float32).min])
def test_nvfp4_experts_are_not_packed_without_every_global_scale(unloaded):
    codes = repacking.Codes(torch.ones(2, 128, 64, dtype=torch.uint8), repacking.K_AXIS)
    scales, global_scales = torch.ones(2, 128, 8).to(torch.float8_e4m3fn), torch.ones(2, 2)
    assert repacking.nvfp4_weight(codes, scales, global_scales, [64, 64], gated=True).groups == 2
    global_scales[1, 1] = unloaded
    with pytest.raises(gemmtune.InvalidProblem, match="global scales"):
        repacking.nvfp4_weight(codes, scales, global_scales, [64, 64], gated=True)


def test_layers_without_a_tuned_kernel_are_left_with_the_reason(fake_gpu):
    takeover, linear = take(fp8(weights(64, 260), activations="unquantised"))
    assert (linear, takeover.report.taken) == (None, {})
    assert "no tuned kernel for n=64 k=260 dtype=fp8 a_dtype=bf16" in takeover.report.left["layer"]
    fake_gpu.device = CATALOGUE["a100"]
    takeover, _ = take(int4(weights(64, 256)))
    assert "no kernels tuned for sm_80" in takeover.report.left["layer"]


@pytest.mark.parametrize(("baseline_us", "is_taken"), [(11.0, True), (9.0, False)])
def test_the_server_keeps_a_layer_where_its_kernel_was_faster(
    fake_gpu, server, monkeypatch, baseline_us, is_taken
):
    monkeypatch.setenv("GEMMTUNE_SERVER", server.address)
    result = replace(tune_result(time_us=10.0), baseline=timing(baseline_us))
    with server.database.write() as connection:
        record_result(connection, H100, OLD, result, worker_id="worker-1")
    with gemmtune.Client(server.address, device="h100", cache_dir=False) as watcher:
        eventually(lambda: watcher.best(PROBLEM).time_us)
    w = gemmtune.DenseWeight(torch.empty(PROBLEM.n, PROBLEM.k, dtype=torch.bfloat16))
    takeover, linear = take(w, Batches((PROBLEM.m,), PROBLEM.m))
    takeover._client.close()
    assert (linear is not None) == is_taken
    assert is_taken or "1.11 times as fast" in takeover.report.left["layer"]


def test_the_table_counts_layers_that_are_alike_and_how_problems_are_known(fake_gpu):
    takeover, _ = take(int4(weights(64, 256)), Batches((2,), 2), "model.layers.0.up")
    takeover.report.taken["model.layers.1.up"] = takeover.report.taken["model.layers.0.up"]
    takeover.report.left["lm_head"] = "it is tied"
    _, _, taken, left, _, problems = map(str.split, takeover.finish().splitlines())
    assert " ".join(taken) == "model.layers.*.up 2 taken: w4a16 in groups of 128"
    assert " ".join(left) == "lm_head 1 left: it is tied"
    assert " ".join(problems).startswith("problems: 0 measured, 0 nearest, 2 estimated;")


def test_the_table_names_the_calls_that_will_be_refused(fake_gpu):
    takeover, _ = take(int4(weights(64, 256)), Batches((2,), 2))
    assert "  refused when called: reload, save" in takeover.finish(["reload", "save"]).splitlines()


@pytest.fixture
def graphs(fake_gpu, monkeypatch):
    """Takes the place of PyTorch's class."""

    class Graph:
        replays = 0

        def capture_begin(self, pool):
            fake_gpu.capturing = True

        def capture_end(self):
            fake_gpu.capturing = False

        def replay(self):
            self.replays += 1

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    return Graph


def test_a_service_hears_of_the_model_and_of_each_replay(graphs, server, monkeypatch):
    monkeypatch.setenv("GEMMTUNE_SERVER", server.address)
    w, batches = gemmtune.DenseWeight(weights(64, 256)), Batches((4,), 4)
    takeover, linear = take(w, batches, "model.layers.0.up")
    takeover.linear(f"{DRAFTER}fc", w, None, None, torch.bfloat16, batches)
    stacks = (weights(8 * n, k).view(8, n, k) for n, k in ((256, 256), (256, 128)))
    gate_up, down = map(gemmtune.DenseWeight, stacks, ("concatenated", None))
    expert_map = torch.tensor([*range(8), *[-1] * 16], dtype=torch.int32)
    takeover.experts(
        "model.layers.0.experts", gate_up, down, SILU, expert_map, torch.bfloat16, batches, 2
    )
    takeover.finish()
    earlier = graphs()
    takeover.report_use("org/tiny")
    takeover.report_use("org/tiny")

    one, two = graphs(), graphs()
    for launches, graph in enumerate((one, two), 1):
        graph.capture_begin(pool=None)
        for _ in range(launches):
            linear(random(4, 256), w.data, None)
        graph.capture_end()
    for graph in (earlier, one, two, two):
        graph.replay()
    takeover._client.close()

    assert [graph.replays for graph in (earlier, one, two)] == [1, 1, 2]
    usage = "SELECT calls, captures FROM usage WHERE m = 4 AND captures > 0"
    eventually(lambda: rows(server, usage) == [(5, 3)])
    layers = "SELECT model, layer, rows_per_token, expert_ranks FROM model_layers ORDER BY layer"
    assert rows(server, layers) == [
        ("org/tiny", "experts.down_proj", 2, 3),
        ("org/tiny", "experts.gate_up_proj", 2, 3),
        ("org/tiny", "up", 1, 1),
    ]


def test_without_a_service_graphs_are_untouched(graphs):
    before = dict(vars(graphs))
    take(int4(weights(64, 256)))[0].report_use("org/tiny")
    assert vars(graphs) == before


@pytest.mark.gpu
def test_replays_of_real_graphs_are_counted(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("Graph", (torch.cuda.CUDAGraph,), {}))
    count_replays()
    client, graph = gemmtune.Client(None), torch.cuda.CUDAGraph()
    x, w = (torch.ones(size, 256, dtype=torch.bfloat16, device="cuda") for size in (16, 512))
    layer = client.prepare(w)
    layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)
    graph.replay(), graph.replay()
    assert (y == 256).all() and sum(client.stats().calls.values()) == 3


class Merged(nn.Module):
    def forward(self, x):
        return x, None


class GatedSilu(nn.Module):
    pass


def plain(self, x):
    x, _ = self.first(x)
    return self.last(self.act(x))[0]


def keeps_the_projection(self, x):
    both, _ = self.first(x)
    return self.act(both) + both


def adds_the_bias_late(self, x):
    both, bias = self.first(x)
    return self.act(both + bias)


def shares_the_activation(self, x):
    return self.act(self.first(x)[0]) + self.act(self.last(x)[0])


def branches(self, x):
    return self.act(self.first(x)[0]) if x.sum() else x


@pytest.mark.parametrize(
    "forward", [plain, keeps_the_projection, adds_the_bias_late, shares_the_activation, branches]
)
def test_a_gate_is_fused_only_where_nothing_else_could_tell(forward):
    block = type("Block", (nn.Module,), {"forward": forward})()
    block.first, block.act, block.last = Merged(), GatedSilu(), Merged()
    gates = find_gates(nn.Sequential(block), lambda module: {GatedSilu: SILU}.get(type(module)))
    assert list(gates) == ([block.first] if forward is plain else [])
    for gate in gates.values():
        gate.remove_activation()
    assert isinstance(block.act, nn.Identity) == (forward is plain)


def returns_the_activation_too(self, x):
    x = self.act(self.first(x)[0])
    return self.last(x)[0], x


def reads_another_input_too(self, x):
    return self.last(self.act(self.first(x)[0]))[0] + self.last(x)[0]


@pytest.mark.parametrize("forward", [plain, returns_the_activation_too, reads_another_input_too])
def test_a_gates_outputs_may_be_reordered_only_for_a_layer_that_alone_reads_them(forward):
    block = type("Block", (nn.Module,), {"forward": forward})()
    block.first, block.act, block.last = Merged(), GatedSilu(), Merged()
    [gate] = find_gates(block, lambda module: {GatedSilu: SILU}.get(type(module))).values()
    assert gate.reader is (block.last if forward is plain else None)


def test_a_down_projection_in_activation_order_needs_no_launch_behind_a_gate_of_ours(fake_gpu):
    block, takeover = nn.Module(), Takeover(VLLM, agreed_results(H100, ALONE), 0)
    block.first, block.last = Merged(), Merged()
    gate_up, down = int4(weights(256, 128)).as_gate_up("interleaved"), reordered(weights(64, 128))
    x, client = random(4, 128), takeover._client
    expected = client.linear(client.linear(x, gate_up, epilogue=SILU), down)

    gate = Gate(block, "first", "act", SILU, block.last)
    for layer, weight, own_gate in ((block.first, gate_up, gate), (block.last, down, None)):
        layer.bias, layer.params_dtype = None, torch.bfloat16
        layer.linear = take_linear(
            takeover, "layer", layer, weight, own_gate, Batches((), 4), adds_bias=True
        )
    for layer in (block.first, block.last):
        x = layer.linear(x, layer.weight_data, None)
    assert_close(x, expected.double())
    assert block.last.linear._layer.parameters.w.column_order is None
