import contextlib
import functools
from importlib.util import find_spec

import pytest

pytest.register_assert_rewrite("tests.serving.judging", "tests.serving.logprobs")


def _server_of(path):
    return "sglang" if path.parent.name == "sglang" else "vllm"


class _WithoutItsServer(pytest.Module):
    def collect(self):
        pytest.skip(f"needs {_server_of(self.path)}", allow_module_level=True)


def pytest_pycollect_makemodule(module_path, parent):
    is_installed = find_spec(_server_of(module_path))
    return None if is_installed else _WithoutItsServer.from_parent(parent, path=module_path)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Writes the checkpoint of a recipe, or of one of `RECIPES` by its name."""
    from tests.serving.checkpoints import RECIPES, write

    def written(recipe):
        return write(recipe, tmp_path_factory.mktemp("model"))

    named = functools.cache(lambda name: written(RECIPES[name]))
    return lambda recipe: named(recipe) if isinstance(recipe, str) else written(recipe)


@pytest.fixture
def switched_on(tmp_path, tmp_path_factory):
    """The environment of a server with the plug-in. All share a cache of kernels."""
    return {
        "GEMMTUNE_ENABLE": "1",
        "GEMMTUNE_SERVER": "",
        "GEMMTUNE_SNAPSHOT": "",
        "GEMMTUNE_CACHE_DIR": str(tmp_path_factory.getbasetemp() / "gemmtune"),
        "XDG_DATA_HOME": str(tmp_path / "data"),
    }


@pytest.fixture
def cpu_server(switched_on, tmp_path, tmp_path_factory):
    """Makes servers that are yet to start, with the plug-in switched on. They share caches."""
    from tests.serving.cpu_server import CpuServer

    defaults = switched_on | {"VLLM_CACHE_ROOT": str(tmp_path / "vllm")}
    with contextlib.ExitStack() as servers:

        def make(ranks=1, card="h100", **environment):
            scratch = tmp_path_factory.mktemp("server")
            server = CpuServer(scratch, defaults | environment, ranks, card)
            servers.callback(server.close)
            return server

        yield make
