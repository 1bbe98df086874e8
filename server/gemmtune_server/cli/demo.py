"""`gemmtune demo`, which is what `make run` runs."""

from gemmtune_kernels.errors import NoGpu
from gemmtune_kernels.problem import Problem
from gemmtune_server.cli import output, progress
from gemmtune_server.cli.connection import Target
from gemmtune_server.cli.launch_check import launch_and_check
from gemmtune_server.cli.options import Db, Replay

_LLAMA_8B_LAYERS = {
    "qkv": (6144, 4096),
    "out": (4096, 4096),
    "gate_up": (28672, 4096),
    "down": (4096, 14336),
}
_TOKEN_COUNTS = (1, 16, 256)
_STAND_IN = "h100"


def demo(db: Db = None, replay: Replay = None) -> None:
    """Tune Llama-3.1-8B's layers, look each winner up, launch it and check its output."""
    from gemmtune_kernels.runtime.devices import list_gpus

    try:
        device = f"replay-{replay}" if replay else list_gpus()[0].device_class.name
    except NoGpu as error:
        output.warn(f"No GPU to run on ({error}), so timings of a real H100 are replayed.")
        replay, device = _STAND_IN, f"replay-{_STAND_IN}"
    layers = {
        Problem(m, n, k): name for name, (n, k) in _LLAMA_8B_LAYERS.items() for m in _TOKEN_COUNTS
    }
    problems = list(layers)

    with Target(db=db, replay=replay).session(workers=True, device=device) as session:
        client = session.client
        job = client.tune(problems)
        status = progress.follow(session, job.status())
        if status.progress.failed or status.progress.cancelled:
            progress.report(status, list(job.tasks()), as_json=False)
            progress.exit_unless_succeeded(status)

        answers = [client.best(problem) for problem in problems]
        errors = [""] * len(problems)
        if not replay:
            client.warmup(problems)
            errors = [f"{launch_and_check(client, problem):.0%}" for problem in problems]

    rows = (
        (
            layers[problem],
            f"{problem.m}x{problem.n}x{problem.k}",
            answer.source,
            answer.spec,
            *progress.timing_cells(problem, answer.device, answer.time_us, answer.baseline_us),
            error,
        )
        for problem, answer, error in zip(problems, answers, errors, strict=True)
    )
    output.print_table(("layer", "bf16", "source", *progress.TIMING_HEADINGS, "error"), rows)
    output.say(progress.summary(status))
    if replay:
        output.say(
            f"This was a replay of timings recorded on a real {replay.upper()}. "
            "No kernel was launched, and no output was checked."
        )
    else:
        output.say(
            f"Each answer ran on {device} through client.linear, and every output is right: "
            "`error` is the worst element's share of its tolerance."
        )
