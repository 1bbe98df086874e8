"""Each table of the kernel benchmarks on the fake GPU, with a small layer and no timing."""

import gc
from dataclasses import replace
from unittest.mock import Mock

import pytest

pytest.importorskip("torch")

from benchmarks.kernels import feed_forward, moe, operands, other_formats, report, timing
from benchmarks.kernels.__main__ import TABLES
from benchmarks.kernels.figures import Figures, Row
from benchmarks.kernels.suite import Layer
from gemmtune import Client, Source

OURS = {"stored", "own", "portable", *moe.FORMATS, *other_formats.SCHEMES}
TOKENS = 3


class TunedClient(Client):
    def launched(self, problem):
        return replace(super().launched(problem), source=Source.MEASURED)


class UntimedBench:
    """Checks the output of each contender that is ours."""

    def __init__(self, client):
        self.stored = self.own = client
        self.rows = []

    def race(self, layer, tokens, entrants):
        for name in OURS & entrants.keys():
            contender = entrants[name]()
            timing.check(contender.launch(contender.copies[-1]), contender.expected)
        self.rows.append(Row(str(layer), tokens, dict.fromkeys(entrants, 1.0)))
        return self.rows[-1]


@pytest.mark.parametrize("name", TABLES)
def test_a_table_launches_what_it_tunes_and_gets_what_it_expects(name, fake_gpu, monkeypatch):
    monkeypatch.setattr(operands, "DEVICE", "cpu")
    monkeypatch.setattr(operands, "ROTATION_BYTES", 1)
    for module in (moe, feed_forward):
        monkeypatch.setattr(module, "dense_flops_per_us", lambda fp8: 1e9)
    table = TABLES[name]
    layer = Layer(256, 128, experts=4, top_k=2) if table.layers[0].experts else Layer(256, 128)

    with TunedClient(None) as client:
        bench = UntimedBench(client)
        table.measure(bench, layer, [TOKENS])
    assert {launch.problem for launch in fake_gpu.launches} == set(table.problems(layer, TOKENS))

    contender, rival = table.comparisons[0]
    text = report.markdown(table, Figures(name, "card", "versions", bench.rows), per_layer=True)
    assert f"{contender} over {rival}" in text


def test_a_capture_that_cannot_begin_leaves_the_garbage_collector_on(monkeypatch):
    graph = Mock(**{"capture_begin.side_effect": RuntimeError("cannot begin")})
    monkeypatch.setattr("torch.cuda.CUDAGraph", lambda: graph)
    monkeypatch.setattr("torch.cuda.Event", Mock(**{"return_value.elapsed_time.return_value": 1}))
    with pytest.raises(RuntimeError, match="cannot begin"):
        timing.capture(timing.Contender(Mock(), [None]))
    assert gc.isenabled()
    graph.capture_end.assert_not_called()
