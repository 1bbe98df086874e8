"""An engine that behaves as its arguments say, and notes in a file what it does."""

import os
import sys
import time
from pathlib import Path

from benchmarks.engines.engine import Benchmark
from benchmarks.engines.figures import Facts, Sample

benchmark = Benchmark()
name, behaviour, folder = (benchmark.arguments[key] for key in ("name", "behaviour", "folder"))
folder = Path(folder)
turns = 0


def note(event):
    with (folder / "events").open("a") as events:
        events.write(f"{event} {name}\n")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "TZ"
    except OSError:
        return False


def measure():
    global turns
    turns += 1
    others = {int(path.stem) for path in folder.glob("*.pid")} - {os.getpid()}
    for _ in range(200):  # A process takes a signal only when it is next scheduled.
        if not (crowded := any(map(is_running, others))):
            break
        time.sleep(0.01)
    note("crowded" if crowded else "turn")
    if turns == 2 and behaviour == "dies in its second turn":
        sys.exit("an illegal address")
    if turns == 2 and behaviour == "hangs in its second turn":
        time.sleep(600)
    return {"batch 1": [Sample(turns)]}


(folder / f"{os.getpid()}.pid").touch()
note("start")
if behaviour == "dies":
    sys.exit("MemoryError: out of memory\nWarning: a process group was left open")
while behaviour == "hangs" or (behaviour == "is late" and not (folder / "go").exists()):
    time.sleep(0.02)
benchmark.announce_loaded()
benchmark.take_turns(Facts(), measure)
