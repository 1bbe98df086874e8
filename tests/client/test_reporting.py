"""What a client tells the service of its launches, its rejections and its model."""

import threading

import pytest
import sqlalchemy as sa

import gemmtune
from gemmtune import Problem, Source
from tests.client.tensors import torch
from tests.server.samples import NEW, PROBLEM, eventually, portable_specs, record, start_worker


def rows(server, query):
    with server.database.read() as connection:
        return connection.execute(sa.text(query)).all()


@pytest.fixture
def ready(server, connect, fake_gpu):
    """A client with a stale winner, and a function that launches it."""
    start_worker(server.database, NEW)
    record(server.database)
    client, fake_gpu.computes = connect(), False
    eventually(lambda: client.best(PROBLEM).stale)
    layer = client.prepare(torch.empty(PROBLEM.n, PROBLEM.k, dtype=torch.bfloat16))
    return client, lambda: layer(torch.empty(PROBLEM.m, PROBLEM.k, dtype=torch.bfloat16))


def test_launches_and_replays_are_calls_and_lookups_are_not(server, fake_gpu, ready):
    client, launch = ready
    client.warmup([PROBLEM])
    client.lookup(PROBLEM)
    counter = gemmtune.ReplayCounter()
    with counter:
        launch()  # It is no part of the graph.
        fake_gpu.capturing = True
        launch(), launch()
        elsewhere = threading.Thread(target=launch)
        elsewhere.start(), elsewhere.join()
    launch()
    counter.add()
    counter.add(10)
    stats = client.stats()
    assert (stats.lookups, stats.calls) == ({Source.MEASURED: 1}, {Source.MEASURED: 23})
    assert (stats.stale_calls, stats.captures) == (23, 4)
    query = "SELECT calls, captures FROM usage WHERE source = 'measured' AND stale"
    eventually(lambda: rows(server, query) == [(23, 4)])

    with counter:
        launch()
    counter.add()
    assert client.stats().calls == {Source.MEASURED: 24}
    with pytest.raises(gemmtune.InvalidOption, match="not -1"):
        counter.add(-1)


@pytest.mark.gpu
def test_a_real_graph_has_its_replays_counted():
    client, counter, graph = gemmtune.Client(None), gemmtune.ReplayCounter(), torch.cuda.CUDAGraph()
    x, w = (torch.ones(size, 256, dtype=torch.bfloat16, device="cuda") for size in (16, 512))
    layer = client.prepare(w)
    client.warmup([Problem(16, 512, 256)])
    layer(x)
    with counter, torch.cuda.graph(graph):
        y = layer(x)
    graph.replay()
    counter.add()
    assert (y == 256).all() and sum(client.stats().calls.values()) == 2


def test_the_service_hears_which_spec_was_rejected_and_why(server, fake_gpu, ready):
    client, launch = ready
    fake_gpu.refused = {portable_specs()[0]}
    client.warmup([PROBLEM])
    launch()
    query = "SELECT m, spec, reason, rejections FROM rejected_specs"
    ((m, spec, reason, count),) = eventually(lambda: rows(server, query))
    assert (m, spec, count) == (16, str(portable_specs()[0]), 1) and "told to refuse" in reason


def test_a_model_is_reported_once_the_service_is_back(server, connect):
    down, experts = Problem(1, 512, 1024), Problem(2, 512, 128, groups=8)
    modules = {f"model.layers.{i}.mlp.down_proj": down for i in range(12)}
    modules |= {"model.layers.12.mlp.experts.down_proj": experts, "lm_head": down}
    client = connect()
    server.stop()
    client.report_model("org/tiny", modules, expert_ranks=4)
    server.start()
    query = (
        "SELECT model, layer, count, rows_per_token, expert_ranks FROM model_layers ORDER BY layer"
    )
    assert eventually(lambda: rows(server, query)) == [
        ("org/tiny", "lm_head", 1, 1, 1),
        ("org/tiny", "mlp.down_proj", 12, 1, 1),
        ("org/tiny", "mlp.experts.down_proj", 1, 2, 4),
    ]
    with pytest.raises(gemmtune.InvalidOption, match="from 1 to 256 kinds of layer"):
        client.report_model("empty", {})
    with pytest.raises(gemmtune.InvalidOption, match="expert_ranks must be from 1"):
        client.report_model("org/tiny", modules, expert_ranks=0)
