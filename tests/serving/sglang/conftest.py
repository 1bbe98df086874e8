import contextlib
import functools

import pytest


@pytest.fixture(scope="session")
def checkpoint(checkpoint):
    """Here a name is that of one of SGLang's recipes, which this release must be able to load."""
    from tests.serving.sglang.recipes import RECIPES, skip_in_older_releases

    @functools.cache
    def named(name):
        skip_in_older_releases(name)
        return checkpoint(RECIPES[name])

    return lambda recipe: named(recipe) if isinstance(recipe, str) else checkpoint(recipe)


@pytest.fixture
def cpu_server(switched_on, tmp_path_factory):
    """Makes servers that are yet to start, with the plug-in switched on."""
    from tests.serving.sglang.cpu_server import CpuServer

    with contextlib.ExitStack() as servers:

        def make(card="h100", **environment):
            server = CpuServer(tmp_path_factory.mktemp("server"), switched_on | environment, card)
            servers.callback(server.close)
            return server

        yield make
