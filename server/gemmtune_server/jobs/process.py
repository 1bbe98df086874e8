"""A subprocess that talks to its parent and never outlives it.

`multiprocessing` would import the program's `__main__` again in each child, and leave the child
running when the parent is killed.
"""

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from gemmtune_server import logs

_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _main; _main()"


class Subprocess:
    """Runs `target(connection, *arguments)`. Only these two processes can reach the connection."""

    def __init__(self, target: Callable[..., None], *arguments: Any) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), *sys.path],
                stdin=subprocess.PIPE,
                stdout=sys.__stderr__,  # The parent's standard output may be a JSON document.
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent to act on.
            )
        self.connection = Connection(ours.detach())
        self.connection.send(logs.current())
        self.connection.send((target, arguments))

    def kill(self) -> int:
        """End the process if it still runs, and return its exit status."""
        self._process.kill()
        self._process.communicate()
        self.connection.close()
        return self._process.returncode


def _main() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    try:
        logs.configure(connection.recv())
        target, arguments = connection.recv()
        target(connection, *arguments)
    except (EOFError, ConnectionError):
        pass  # The parent has gone.
    except Exception:
        logging.getLogger(__name__).exception("unexpected error")
        os._exit(1)
    os._exit(0)  # Neither a lost CUDA context nor DBOS's threads may hold up the exit.


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # Nothing is ever written: this returns when the pipe closes.
    os._exit(1)
