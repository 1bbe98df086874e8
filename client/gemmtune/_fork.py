"""Tells objects that hold threads, locks or channels about `fork`."""

import os
import threading
import weakref

_members: "weakref.WeakSet[ForkAware]" = weakref.WeakSet()
_prepared: list["ForkAware"] = []
_forking = threading.Lock()


class ForkAware:
    """Call `__init__` last: from then on the hooks may run."""

    def __init__(self) -> None:
        _members.add(self)

    def _before_fork(self) -> None:
        pass

    def _after_fork_in_parent(self) -> None:
        pass

    def _after_fork_in_child(self) -> None:
        """Only the forking thread lives on, so a lock that another held is never released."""


def _before() -> None:
    _forking.acquire()
    _prepared.extend(_members)
    for member in _prepared:
        member._before_fork()


def _after_in_parent() -> None:
    while _prepared:
        _prepared.pop()._after_fork_in_parent()
    _forking.release()


def _after_in_child() -> None:
    while _prepared:
        _prepared.pop()._after_fork_in_child()
    _forking.release()


os.register_at_fork(
    before=_before, after_in_parent=_after_in_parent, after_in_child=_after_in_child
)
