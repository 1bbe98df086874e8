import contextlib

import pytest

import gemmtune
from gemmtune._table import watcher
from gemmtune_kernels.backends.families.planner import Planner
from gemmtune_server.api.server import Settings, running


class Server:
    """A real service without workers, which can be stopped and started at one address."""

    def __init__(self, database_path):
        self.address = "127.0.0.1:0"
        self._database_path = database_path
        self._running = contextlib.ExitStack()

    def start(self, **settings):
        settings = Settings(self._database_path, listen=self.address, **settings)
        server = self._running.enter_context(running(settings))
        self.address, self.database = server.address, server.database

    def stop(self):
        self._running.close()


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path / "gemmtune.db")
    server.start()
    yield server
    server.stop()


@pytest.fixture
def connect(server, tmp_path, monkeypatch):
    """Makes clients of `server`, and closes them before it stops."""
    monkeypatch.setattr(watcher, "REPORT_INTERVAL_S", 0.05)
    defaults = {"device": "h100", "cache_dir": tmp_path / "cache", "timeout_s": 60}
    with contextlib.ExitStack() as clients:
        yield lambda **options: clients.enter_context(
            gemmtune.Client(server.address, **defaults | options)
        )


@pytest.fixture
def fake_gpu(monkeypatch):
    pytest.importorskip("torch")
    from tests.client.fake_gpu import FakeGpu

    return FakeGpu(monkeypatch)


@pytest.fixture
def always_overlapping(monkeypatch):
    """Kernels as small as a test's would otherwise wait, and hide a missing dependency."""
    monkeypatch.setattr(Planner, "gains_from_overlap", lambda *_: True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the fake GPU and on the GPU, as PyTorch's default device."""
    torch = pytest.importorskip("torch")
    if request.param == "cpu":
        request.getfixturevalue("fake_gpu")
    elif not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param
