"""One worker to a GPU on each machine: two would spoil each other's timings."""

import fcntl
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_SHARED_FOLDER = Path("/tmp/gemmtune-locks")  # Not $TMPDIR, which differs from user to user.


def lock_folder() -> Path:
    return Path(os.environ.get("GEMMTUNE_LOCK_DIR") or _SHARED_FOLDER)


class Holder(NamedTuple):
    pid: int
    database: str
    ready: bool
    """Whether its worker has registered."""


class GpuLock:
    """A file lock, which the kernel frees however its holder ends."""

    def __init__(self, name: str, database: str) -> None:
        self.name = name
        self._database = database
        folder = lock_folder()
        folder.mkdir(parents=True, exist_ok=True)
        self._file = os.open(folder / f"{name}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        with suppress(PermissionError):  # Users share GPUs, so the first opens these to the rest.
            os.fchmod(self._file, 0o666)
            if folder == _SHARED_FOLDER and not folder.is_symlink():
                folder.chmod(0o777)

    def acquire(self) -> bool:
        """Whether we hold the lock now. Never waits."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        self.announce(ready=False)
        return True

    def announce(self, *, ready: bool) -> None:
        note = json.dumps(Holder(os.getpid(), self._database, ready)).encode()
        os.pwrite(self._file, note, 0)
        os.ftruncate(self._file, len(note))

    def holder(self) -> Holder | None:
        """None while a new holder is still announcing itself."""
        try:
            return Holder(*json.loads(os.pread(self._file, 8192, 0)))
        except (ValueError, TypeError):
            return None

    def close(self) -> None:
        os.close(self._file)
