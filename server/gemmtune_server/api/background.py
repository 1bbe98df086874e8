"""Using an asynchronous context manager from blocking code."""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import TypeVar

_Value = TypeVar("_Value")


@contextmanager
def in_background(manager: AbstractAsyncContextManager[_Value]) -> Iterator[_Value]:
    """Stay inside `manager`, on an event loop in a thread of its own, while the block runs."""
    entered: Future[_Value] = Future()
    leave: Future[None] = Future()

    async def stay() -> None:
        try:
            async with manager as value:
                entered.set_result(value)
                await asyncio.wrap_future(leave)
        except Exception as error:
            if entered.done():
                raise
            entered.set_exception(error)

    thread = threading.Thread(target=lambda: asyncio.run(stay()), name="gemmtune-api", daemon=True)
    thread.start()
    try:
        yield entered.result()
    finally:
        leave.set_result(None)
        thread.join()
