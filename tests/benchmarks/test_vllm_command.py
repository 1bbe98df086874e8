"""`python -m benchmarks.vllm` from end to end, with a stand-in for vLLM's server."""

import json
import os
import signal
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.engines import command, tuning
from benchmarks.engines.engine import ROOT
from benchmarks.vllm.server import VLLM
from gemmtune import Problem
from tests.server.cli.conftest import own_folders  # noqa: F401

_SAY_SIDE = "import os\nprint('enabled:', os.environ.get('GEMMTUNE_ENABLE'), flush=True)\n"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    server = _SAY_SIDE + Path(__file__).with_name("fake_vllm.py").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ((plug_in, hook),) = project["entry-points"]["vllm.general_plugins"].items()
    files = {
        "vllm/__init__.py": "",
        "vllm/entrypoints/cli/main.py": server,
        "vllm-9.dist-info/METADATA": "Name: vllm\nVersion: 9\n",
        "vllm-9.dist-info/entry_points.txt": f"[vllm.general_plugins]\n{plug_in} = {hook}\n",
    }
    for name, text in files.items():
        (tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "site" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setattr(command, "gpu_info", lambda: SimpleNamespace(name="Card", total_bytes=1))
    monkeypatch.setattr(command, "free_bytes", lambda: 1 << 40)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_servers_are_tuned_for_timed_and_reported(installed, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GEMMTUNE_ENABLE", "1")
    monkeypatch.setenv("GEMMTUNE_REPLAY", "h100")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr(tuning, "timed_problems", lambda *_: [Problem(16, 4096, 4096)])
    out = tmp_path / "out"
    command.main(VLLM, ["bf16", "--serve", "--rounds", "2", "--tune", "600", "--out", str(out)])

    table = (out / "serving.md").read_text()
    assert capsys.readouterr().out.endswith(table)
    assert table.startswith("Card, vLLM 9. Problems tuned: 1 of 1.")
    assert table.count("× (") == 3
    (saved,) = json.loads((out / "serving.json").read_text())
    assert len(saved["sides"]["gemmtune"]["samples"]["64 at once"]) == 2
    stock = (out / "serving.bf16.stock.log").read_text()
    assert stock.startswith("enabled: None")
    whole_rounds, taken_again = 1 + 2, 1
    assert stock.count("asked for 256") == whole_rounds * (1 + 16 + 64) + taken_again
    assert (out / "serving.bf16.gemmtune.log").read_text().startswith("enabled: 1")
    assert not (tmp_path / "data").exists(), "the user's own database was touched"


def test_engines_that_cannot_start_fail_the_run(installed, tmp_path):
    with pytest.raises(SystemExit, match="1"):
        command.main(VLLM, ["bf16", "--out", str(tmp_path)])
    assert "FAILED: bf16, stock: it ended" in (tmp_path / "steps.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"), [("w4", "choose among bf16, w4a16"), ("--layers 0", "above zero")]
)
def test_bad_options_are_refused(arguments, cause, capsys):
    with pytest.raises(SystemExit):
        command.main(VLLM, arguments.split())
    assert cause in capsys.readouterr().err
