"""Comparing the logprobs of whole engines, stock's and ours, with an fp32 reference."""

import contextlib
from importlib import metadata

from tests.serving.checkpoints import WRONG_ROW
from tests.serving.engines import Engine
from tests.serving.judging import SPECIAL_ROUTER, token_errors


def start_all(entry_points, module, request, checkpoint, tmp_path_factory):
    """Stock's and ours for each selected model. All start at once, since each takes minutes."""
    plugins = metadata.entry_points(group=entry_points)
    assert "gemmtune" in plugins.names, "a server finds the plug-in only where it is installed"
    selected = [item for item in request.session.items if item.path == request.path]
    with contextlib.ExitStack() as running:

        def start(name, who, mode):
            scratch = tmp_path_factory.mktemp(f"{name}-{who}", numbered=False)
            engine = Engine(module.__name__, checkpoint(name), scratch, who == "ours", mode)
            running.callback(engine.stop)
            return engine

        yield {
            name: (start(name, "stock", "eager"), start(name, "ours", "compiled"))
            for name in (item.callspec.params["name"] for item in reversed(selected))
        }


def assert_as_near_as_stock(name, model, stock, ours):
    our_errors = token_errors(model, ours.answers())
    print(f"\n{name}: {ours.table()}")
    print("  ours ", _summary(our_errors), f"in {ours.answers()['elapsed_s']:.0f} s")
    stock_errors = token_errors(model, stock.answers())
    print("  stock", _summary(stock_errors), f"in {stock.answers()['elapsed_s']:.0f} s")

    assert stock.table() is None
    assert "taken:" in ours.table()
    assert "left:" not in SPECIAL_ROUTER.sub("", ours.table())
    for mine, theirs in zip(our_errors, stock_errors, strict=True):
        assert theirs.mean() < 2 * model.recipe.rounding_error
        assert mine.mean() <= 1.5 * theirs.mean()
        assert mine.max() < WRONG_ROW


def _summary(errors):
    return ", ".join(
        f"{part} {values.mean():.5f} (worst {values.max():.3f})"
        for part, values in errors._asdict().items()
    )
