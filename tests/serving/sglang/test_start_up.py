"""Switching the plug-in on and off, and what it refuses."""

import pytest
import torch

from gemmtune._engines.servers import SGLANG
from tests.serving.sglang.cpu_server import Ended
from tests.serving.sglang.judging import assert_serves

NAMES_WHAT_WORKS = f"not as gemmtune expects.*works with {SGLANG.versions[0]}"


def test_off_means_off(checkpoint, cpu_server):
    model, server = checkpoint("llama"), cpu_server(GEMMTUNE_ENABLE="")
    server.start(model.folder)
    imported = server.imported()
    assert "gemmtune_plugins" in imported
    assert "gemmtune" not in imported
    assert set(server.owners().values()) == {"sglang"}
    assert_serves(server, model)
    assert server.launched() == []


def test_a_switch_that_is_neither_on_nor_off_stops_start_up(checkpoint, cpu_server):
    with pytest.raises(SystemExit, match="GEMMTUNE_ENABLE must be 1 or 0"):
        cpu_server(GEMMTUNE_ENABLE="please").start(checkpoint("llama").folder)


def test_a_release_that_is_not_known_stops_start_up(checkpoint, cpu_server, tmp_path):
    (folder := tmp_path / "sglang-0.5.18.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: sglang\nVersion: 0.5.18\n")
    server = cpu_server()
    server.patch("syspath_prepend", tmp_path)
    with pytest.raises(SystemExit, match=f"SGLang 0.5.18 is {NAMES_WHAT_WORKS}"):
        server.start(checkpoint("llama").folder)


def test_a_missing_hook_stops_start_up_and_names_what_works(checkpoint, cpu_server):
    server = cpu_server()
    server.patch("delattr", "sglang.srt.model_loader.loader.initialize_dummy_weights")
    with pytest.raises(Ended, match=NAMES_WHAT_WORKS):
        server.start(checkpoint("llama").folder)


def test_the_memory_saver_is_refused_by_name(checkpoint, cpu_server):
    server = cpu_server()
    with pytest.raises(Ended, match="does not work with --enable-memory-saver"):
        server.start(checkpoint("llama").folder, enable_memory_saver=True)


def test_calls_that_need_stocks_weights_are_refused_and_harm_nothing(
    checkpoint, cpu_server, tmp_path
):
    model, server = checkpoint("qwen2-awq"), cpu_server()
    server.start(model.folder)
    zeros = [("lm_head.weight", torch.zeros(1024, 512, dtype=torch.float16))]
    has_succeeded, message, *_ = server.call("update_weights_from_disk", str(model.folder))
    assert not has_succeeded
    assert "gemmtune does not work with" in message
    has_succeeded, *_ = server.call("update_weights_from_tensor", zeros)
    assert not has_succeeded
    with pytest.raises(Exception, match="does not work with save_sharded_model"):
        server.call("save_sharded_model", path=str(tmp_path), pattern=None, max_size=None)
    assert_serves(server, model)
