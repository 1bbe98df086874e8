"""A throw-away PostgreSQL cluster, reachable only through a socket in its own folder."""

import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path


def find_programs():
    """The folder that holds initdb, which Debian keeps off the PATH; None without one."""
    initdb = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    return Path(initdb).resolve().parent if initdb else None


class Postgres:
    def __init__(self, *, durable=False):
        self._programs = find_programs()
        self._folder = Path(tempfile.mkdtemp(prefix="gemmtune-pg-"))
        self._options = f"-k {self._folder} -h '' -c fsync={durable} -c max_connections=200"
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
        if self._user:
            shutil.chown(self._folder, self._user)

    def __enter__(self):
        self._run("initdb", "-D", "data", "-U", "gemmtune", "-A", "trust", "-E", "UTF8", "-N")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        self._run("pg_ctl", "start", "-D", "data", "-l", "log", "-o", self._options)

    def stop(self):
        """As a crash would: connections are cut, and the next start replays the log."""
        self._run("pg_ctl", "stop", "-D", "data", "-m", "immediate")

    def create_database(self):
        """The URL of a new, empty database."""
        name = f"test_{uuid.uuid4().hex[:12]}"
        self._run("createdb", "-h", self._folder, "-U", "gemmtune", name)
        return f"postgresql+psycopg://gemmtune@/{name}?host={self._folder}"

    def _run(self, program, *arguments):
        # Not subprocess's `user`, which forks: gRPC's threads restart in the child, and abort it if
        # they see their descriptors closed before the exec.
        as_user = ["setpriv", f"--reuid={self._user}"] if self._user else []
        command = [*as_user, self._programs / program, *arguments]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{program} failed: {done.stderr}")
