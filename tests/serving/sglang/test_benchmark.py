"""The benchmark's engine, on a small model."""

import json
import os
import time
from dataclasses import replace

from benchmarks.engines.cases import OURS
from benchmarks.engines.engine import Engine
from benchmarks.engines.server import Start
from benchmarks.engines.traffic import DECODE_COLUMNS, PREFILL_COLUMN, PREFILLS, STEP_CACHE_TOKENS
from benchmarks.sglang.server import SGLANG
from tests.serving.sglang.engine import ON_THE_CPU

SMALL = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 1}


def test_a_turn_times_every_column(switched_on, tmp_path):
    case = SGLANG.cases(1, 1)["w4a16"]
    case = replace(case, model=case.model | SMALL | {"num_key_value_heads": 1})
    (tmp_path / "config.json").write_text(json.dumps(case.config()))
    start = Start(case, OURS, tmp_path, STEP_CACHE_TOKENS, tmp_path / "cache", serving=False)
    environment = os.environ | switched_on | SGLANG.environment(start)
    arguments = SGLANG.arguments(start) | ON_THE_CPU
    engine = Engine(f"{__package__}.benchmark_engine", arguments, environment, tmp_path / "log")
    try:
        while engine.starting:
            engine.check_start()
            time.sleep(0.1)
        assert not engine.figures.failure
        engine.take_turn(300)
    finally:
        engine.close()

    facts, samples = engine.figures.facts, engine.figures.samples
    assert facts.finite and any(facts.logits) and facts.distinct_tokens > 1
    assert facts.methods["gemmtune.sglang._methods.LinearMethod"] == 5
    assert len(samples[PREFILL_COLUMN]) == PREFILLS
    assert all(len(samples[column]) >= 8 for column in DECODE_COLUMNS.values())
