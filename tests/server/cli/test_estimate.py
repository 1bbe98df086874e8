import json
from dataclasses import replace

import pytest
import sqlalchemy as sa

from gemmtune_kernels.backends.cublaslt.backend import DEFAULT_SPEC
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.search.recording import Recording
from gemmtune_kernels.search.replay import RECORDINGS
from gemmtune_kernels.values.device import CATALOGUE
from gemmtune_server.estimates.cublas import LAUNCH_US, cublas_us, in_16_bits
from gemmtune_server.estimates.power import power_floor_us
from gemmtune_server.store import pins
from gemmtune_server.store.database import Database
from tests.server.samples import H100, record

LLAMA = {
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
DOWN = Problem(16, 4096, 14336)


@pytest.fixture
def model(tmp_path):
    def write(config=LLAMA):
        (tmp_path / "llama").mkdir(exist_ok=True)
        (tmp_path / "llama/config.json").write_text(json.dumps(config))
        return tmp_path / "llama"

    return write


def down_proj(step):
    return next(layer for layer in step["layers"] if layer["name"].endswith("down_proj"))


def test_without_a_database_all_is_modelled_and_none_is_made(gemmtune, model, tmp_path):
    steps = gemmtune("estimate --device h100 --m 1,16,4096 --json", model()).json["steps"]
    assert [step["m"] for step in steps] == [1, 16, 4096]
    for step in steps:
        layers = step["layers"]
        assert step["floor_us"] < step["tuned_us"] <= step["baseline_us"]
        for total in ("tuned_us", "baseline_us"):
            assert step[total] == pytest.approx(sum(each["count"] * each[total] for each in layers))
        assert step["measured_share"] == 0
        assert {(each["source"], each["baseline_source"]) for each in layers} == {
            ("estimated",) * 2
        }
        assert (layers[0]["count"], layers[0]["n"], layers[0]["k"]) == (32, 28672, 4096)
    weights = 32 * 4096 * (6144 + 4096 + 3 * 14336) + 128256 * 4096
    assert steps[0]["floor_us"] == pytest.approx(2 * weights / 3350e3, rel=1e-3)
    assert steps[2]["floor_us"] == pytest.approx(2 * 4096 * weights / 989e6, rel=1e-2)

    text = gemmtune("estimate --device h100", model()).out
    assert "attention, communication" in text and "comes from a cost model" in text
    assert not (tmp_path / "data").exists()


def test_the_baseline_stays_in_16_bits_and_shrinks_with_tp(gemmtune, model):
    plain, packed, split = (
        gemmtune(f"estimate --device h100 --m 1 --json {more}", model()).json["steps"][0]
        for more in ("", "--dtype w4a16", "--tp 2")
    )
    assert packed["baseline_us"] == pytest.approx(plain["baseline_us"])
    assert packed["tuned_us"] < plain["tuned_us"] / 2
    assert split["floor_us"] == pytest.approx(plain["floor_us"] / 2, rel=1e-2)


def test_stored_results_are_used_and_a_pin_is_credited_with_its_own_time(
    gemmtune, model, sqlite_url
):
    def estimate(more=""):
        line = f"estimate --device h100 --m 16,12 --json --db {sqlite_url} {more}"
        return gemmtune(line, model()).json["steps"]

    with Database.open(sqlite_url) as database:
        record(database, DOWN, time_us=100)
        exact, near = estimate()
        assert (down_proj(exact)["tuned_us"], down_proj(exact)["baseline_us"]) == (100, 200)
        assert exact["measured_share"] == pytest.approx(3200 / exact["tuned_us"])
        assert (down_proj(near)["source"], near["measured_share"]) == ("nearest", 0)
        assert 95 < down_proj(near)["tuned_us"] <= 100

        packed = down_proj(estimate("--dtype w4a16")[0])
        assert (packed["source"], packed["baseline_us"]) == ("estimated", 200)

        with database.write() as connection:
            pins.pin(connection, H100, DOWN, DEFAULT_SPEC, "")
        assert down_proj(estimate()[0])["tuned_us"] == 200
        with database.read() as connection:
            assert not connection.execute(sa.text("SELECT * FROM misses")).all()


def test_another_types_baseline_does_not_pass_for_cublas(gemmtune, model, sqlite_url):
    with Database.open(sqlite_url) as database:
        record(database, Problem(16, 4096, 14336, "w4a16"), time_us=20)
    line = f"estimate --device h100 --m 16 --dtype w4a16 --json --db {sqlite_url}"
    layer = down_proj(gemmtune(line, model()).json["steps"][0])
    assert (layer["tuned_us"], layer["baseline_source"]) == (20, "estimated")


def test_a_token_reads_exactly_the_experts_that_it_chooses(gemmtune, model):
    mixtral, two_dense = (
        gemmtune("estimate --device h100 --m 1 --json", model(config)).json["steps"][0]
        for config in (MIXTRAL, LLAMA | {"intermediate_size": 2 * 14336})
    )
    assert mixtral["floor_us"] == pytest.approx(two_dense["floor_us"], rel=1e-3)
    assert mixtral["tuned_us"] == pytest.approx(two_dense["tuned_us"], rel=0.1)


def test_a_gpu_multiplies_only_the_rows_of_its_own_experts(gemmtune, model):
    def steps(options):
        line = f"estimate --device h100 --m 1,16,4096 --json {options}"
        return gemmtune(line, model(MIXTRAL)).json["steps"]

    for shared_out, split in zip(steps("--tp 2 --ep 2"), steps("--tp 2"), strict=True):
        assert shared_out["floor_us"] == pytest.approx(split["floor_us"], rel=0.01)
        for total in ("tuned_us", "baseline_us"):
            assert shared_out[total] == pytest.approx(split[total], rel=0.1)
    # Without --tp, the other GPU's tokens make up for the rows that it takes.
    assert steps("--ep 2")[-1]["floor_us"] == pytest.approx(steps("")[-1]["floor_us"], rel=0.01)


def test_a_race_of_every_row_is_no_measurement_of_a_share(gemmtune, model, sqlite_url):
    with Database.open(sqlite_url) as database:
        record(database, Problem(2, 4096, 14336, groups=4), time_us=100)
    line = f"estimate --device h100 --m 1 --tp 2 --ep 2 --json --db {sqlite_url}"
    layer = down_proj(gemmtune(line, model(MIXTRAL)).json["steps"][0])
    assert layer["source"] == "nearest" and 40 < layer["tuned_us"] < 75


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("MODEL", "name a card"),
        ("MODEL --device v100", "unknown device"),
        ("MODEL --device h100 --m 0", "at least one token"),
        ("MODEL MODEL --device h100", "takes one model"),
        ("16x4096x4096 --device h100", "takes one model"),
    ],
)
def test_bad_input_is_named(gemmtune, model, line, cause):
    outcome = gemmtune(f"estimate {line.replace('MODEL', str(model()))}")
    assert (outcome.code, outcome.out) == (2, "") and cause in outcome.err


def test_tuning_a_model_stores_it_and_ends_with_the_estimate(gemmtune, model, sqlite_url):
    options = f"{model()} --m 16 --no-epilogues --replay h100 --db {sqlite_url}"
    tuned, estimated = gemmtune(f"tune {options}"), gemmtune(f"estimate {options}")
    assert "  measured\n" in estimated.out and tuned.out.endswith(estimated.out)
    [outcome] = json.loads(gemmtune(f"tune {options} --json").out)["estimates"]
    assert outcome["steps"] == gemmtune(f"estimate {options} --json").json["steps"]
    with Database.open(sqlite_url) as database, database.read() as connection:
        query = "SELECT model, count FROM model_layers WHERE problem_key = :key"
        assert connection.execute(sa.text(query), {"key": DOWN.key}).all() == [("llama", 32)]


def test_the_model_of_cublas_follows_the_recorded_races():
    recording = Recording.load(RECORDINGS / "h100.json.gz")
    device = replace(recording.device_class, replay=False)
    errors = [
        abs(cublas_us(problem, device) / race[DEFAULT_SPEC].median_us - 1)
        for problem, race in recording.races.items()
        if DEFAULT_SPEC in race and problem == in_16_bits(problem)
    ]
    assert len(errors) >= 48 and sum(errors) / len(errors) < 0.1


@pytest.mark.parametrize("command", ["estimate", "tune"])
def test_what_the_totals_leave_out_is_named(gemmtune, model, sqlite_url, command):
    line = f"{command} --m 16 --for vllm --replay h100 --db {sqlite_url}"
    assert "leave out" not in gemmtune(line, model()).err
    lacking = {"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*o_proj": {"bits": 3}}}
    folder = model(LLAMA | {"tie_word_embeddings": True, "quantization_config": lacking})
    assert "totals of llama leave out self_attn.o_proj, lm_head\n" in gemmtune(line, folder).err


def test_no_modelled_time_beats_what_the_power_cap_allows(gemmtune, model):
    step = gemmtune("estimate --device h200 --m 256 --json", model()).json["steps"][0]
    down, h200 = DOWN.with_m(256), CATALOGUE["h200"]
    floor_us = power_floor_us(down, h200)
    assert cublas_us(down, h200) < floor_us  # So a burst is faster.
    assert down_proj(step)["baseline_us"] == down_proj(step)["tuned_us"] == pytest.approx(floor_us)


def test_more_experts_than_a_race_reached_add_no_launches(gemmtune, model, sqlite_url):
    with Database.open(sqlite_url) as database:
        record(database, Problem(2, 4096, 14336, groups=8), time_us=LAUNCH_US)
    line = f"estimate --device h100 --m 1 --json --db {sqlite_url}"
    layer = down_proj(gemmtune(line, model(MIXTRAL)).json["steps"][0])
    assert (layer["source"], layer["tuned_us"]) == ("measured", pytest.approx(LAUNCH_US))
