"""The pages of models, in a browser."""

import pytest

from gemmtune_kernels.problem.problem import Problem
from gemmtune_server.dashboard.listing import Listing
from gemmtune_server.dashboard.model_details import layer_names, model_on_devices
from gemmtune_server.store.models import StoredLayer, Use, add_model, find_model
from tests.server.samples import H100, H200, PROBLEM, record

expect = pytest.importorskip("playwright.sync_api").expect

HEAD, STRANGER = Problem(16, 32768, 4096), Problem(16, 1024, 1024)


def add_models(database):
    """On the H100 the head takes longest, and the other layer is furthest from its floor."""
    record(database, PROBLEM, time_us=20)
    record(database, HEAD, time_us=90)
    record(database, PROBLEM, time_us=10, device=H200)
    record(database, STRANGER)
    layers = [StoredLayer("lm_head", 1, HEAD.key, 1), StoredLayer("o_proj", 4, PROBLEM.key, 1)]
    with database.write() as connection:
        add_model(connection, "tiny", layers, Use.TUNED)
        add_model(connection, "other", [StoredLayer("dense", 1, PROBLEM.key, 1)], Use.SERVED)


def test_a_models_page_gives_its_step_on_each_card(sqlite, visit):
    add_models(sqlite)
    page = visit("/models")
    expect(page.locator("tr", has_text="tiny").locator("td")).to_contain_text(
        ["bf16", "402.7 MB", "5"]
    )
    page.get_by_role("link", name="tiny").click()
    expect(page.locator(".device h1")).to_have_text(["On H100", "On H200"])
    h100, h200 = page.locator(".device").all()
    expect(h100.locator(".figures")).to_contain_text("2 of 30 problems")
    expect(h100.locator(".steps tbody tr").nth(1).locator("td")).to_contain_text(
        ["16", "340", "100.0%", "170", "100.0%", "2.00×"]
    )
    expect(h100.locator(".layers td.text")).to_have_text(["o_proj", "lm_head"])
    expect(h200.locator(".layers tr", has_text="lm_head")).to_contain_text("~")

    h100.locator(".steps").get_by_role("link", name="256").click()
    expect(h100.locator(".layers .badge")).to_have_text(["estimated"] * 2)


def test_a_card_without_results_is_estimated_or_refused(sqlite, visit):
    with sqlite.write() as connection:
        key = Problem(1, 4096, 4096, "fp8").key
        add_model(connection, "fp8", [StoredLayer("o_proj", 4, key, 1)], Use.SERVED)
    page = visit("/model?id=1")
    expect(page.locator("main")).to_contain_text("No card has a result")
    page.get_by_label("Device class").select_option(label="H200")
    page.get_by_role("button", name="Show").click()
    expect(page.locator(".figures")).to_contain_text("0.0% measured")
    expect(page.locator("nav [aria-current]")).to_have_text("Models")
    notice = visit("/model?id=1&device=a100").locator(".notice")
    expect(notice).to_contain_text("no FP8 units")
    expect(notice).to_contain_text("as they were stored")


def test_a_gpu_is_counted_with_only_its_share_of_the_experts_rows(sqlite):
    def floor_us(tokens, expert_ranks):
        layer = StoredLayer("down_proj", 4, Problem(2, 4096, 4096, groups=8).key, 2, expert_ranks)
        with sqlite.write() as connection:
            stored = find_model(connection, add_model(connection, "mixture", [layer], Use.SERVED))
            (on_h100,) = model_on_devices(connection, stored, "h100", tokens)
        return on_h100.steps[tokens].floor_us

    assert floor_us(8192, expert_ranks=4) == pytest.approx(floor_us(2048, expert_ranks=1))


def test_results_name_their_layers_and_are_filtered_by_model(sqlite, visit):
    add_models(sqlite)
    page = visit("/results?device=h100")
    expect(page.locator("tbody tr")).to_have_count(3)
    expect(page.locator(".names")).to_have_text(["tiny: lm_head", "other: dense, tiny: o_proj"])
    page.get_by_label("Model").select_option("tiny")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("tbody tr")).to_have_count(2)
    expect(page.locator(".names")).to_have_text(["lm_head", "o_proj"])


def test_the_queries_run_on_either_database(database):
    add_models(database)
    with database.read() as connection:
        assert len(Listing(model="other").rows(connection, 10)) == 2
        assert layer_names(connection, [HEAD.key]) == {HEAD.key: ["tiny: lm_head"]}
        [on_h100] = model_on_devices(connection, find_model(connection, 1), H100.name, 16)
    assert on_h100.steps[16].tuned_us == 170
