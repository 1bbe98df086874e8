"""Run every benchmark in turn, each in a process of its own: `python -m benchmarks`."""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent
NOT_BENCHMARKS = {"__init__", "__main__", "fit_cost_model"}


def benchmark_names() -> list[str]:
    modules = {path.stem for path in FOLDER.glob("*.py")}
    packages = {path.parent.name for path in FOLDER.glob("*/__main__.py")}
    return sorted((modules | packages) - NOT_BENCHMARKS)


def main() -> None:
    if sys.argv[1:]:
        sys.exit(f"for options, run benchmarks.NAME, one of: {', '.join(benchmark_names())}")
    failed = []
    for name in benchmark_names():
        print(f"\n# {name}\n", flush=True)
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        if subprocess.run(command, cwd=FOLDER.parent).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
