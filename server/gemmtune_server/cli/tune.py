"""`gemmtune tune`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from gemmtune import Client, ServiceError
from gemmtune.protocol.limits import fitted_text
from gemmtune.protocol.wire import encode_enum, encode_problem
from gemmtune.v1 import tuner_pb2 as pb
from gemmtune_kernels.problem.tuning import Effort
from gemmtune_kernels.values.device import DeviceClass, parse_device
from gemmtune_kernels.values.errors import InfeasibleSpec
from gemmtune_server.cli import job_report, options, output, progress, step_report
from gemmtune_server.cli.connection import Target
from gemmtune_server.cli.environments import promotion_notes
from gemmtune_server.cli.estimate import step_sizes
from gemmtune_server.cli.options import BadOptions, comma_separated, option
from gemmtune_server.cli.problems import Workloads
from gemmtune_server.estimates.step import Step, estimate_step
from gemmtune_server.jobs.request import MAX_PRIORITY
from gemmtune_server.workloads import Model, Workload


@dataclass(frozen=True)
class JobOptions:
    devices: Annotated[
        list[str] | None, option("--device", "Each card or class to tune for.", metavar="DEVICE")
    ] = None
    effort: Annotated[Effort, option("--effort", "How hard to search.")] = Effort.DEFAULT
    budget_s: Annotated[
        float | None, option("--budget", "Time to search each problem.", metavar="SECONDS")
    ] = None
    families: options.Families = None
    force: Annotated[bool, option("--force", "Tune even what has a fresh result.")] = False
    stale: Annotated[bool, option("--stale", "Also tune whatever has a stale result.")] = False
    environment: options.Environment = None
    priority: Annotated[
        int, option("--priority", "Higher runs sooner.", min=-MAX_PRIORITY, max=MAX_PRIORITY)
    ] = 0
    labels: options.Labels = None
    idempotency_key: Annotated[
        str | None,
        option("--idempotency-key", "A repeated key gets the job it first made.", metavar="KEY"),
    ] = None

    def request(self, target: Target) -> pb.SubmitJobRequest:
        named = map(target.device_or_replayed, comma_separated(self.devices) or [""])
        devices = list(filter(None, named))
        for device in devices:
            parse_device(device)  # Refuse a misspelling before any worker is started.
        return pb.SubmitJobRequest(
            devices=devices,
            effort=encode_enum(self.effort),
            budget_s=self.budget_s,
            families=comma_separated(self.families),
            force=self.force,
            stale=self.stale,
            environment=self.environment,
            priority=self.priority,
            labels=options.parse_labels(self.labels),
            idempotency_key=self.idempotency_key,
        )


class _Outcome(NamedTuple):
    model: Model
    device: DeviceClass
    steps: list[Step]

    def as_json(self) -> dict[str, object]:
        steps = step_report.steps_json(self.steps)
        return {"model": self.model.name, "device": self.device.name, "steps": steps}


def tune(
    workloads: Workloads,
    job_options: JobOptions,
    target: Target,
    workers: options.Workers = True,
    wait: Annotated[bool, option("--wait/--no-wait", "Follow the job to its end.")] = True,
    as_json: options.Json = False,
) -> None:
    """Tune a workload, on --server's fleet or else on this machine."""
    request = job_options.request(target)
    only_stale = job_options.stale and not workloads.workloads
    workload = Workload() if only_stale else workloads.read(request.devices)
    if not wait and workers and not target.remote:
        raise BadOptions("--no-wait needs workers that outlive it: give --server or --no-workers")

    with target.session(workers=workers) as session:
        if not request.devices:
            if session.check_workers:
                request.devices.extend(_local_classes())  # The database may know others too.
            if workload.models:
                cards = request.devices or progress.served_devices(session.client)
                workload = workloads.on_cards(cards)
        request.problems.extend(map(encode_problem, workload.problems))
        job = session.client.service.call("SubmitJob", request).job
        models = [model for model in workload.models if model.layers]
        for model in models:
            _store(session.client, model)
        if not wait:
            job_report.announce(session.client, job, as_json)
            return
        job = progress.follow(session, job)
        tasks = list(session.client.job(job.id).tasks())
        outcomes = list(_outcomes(session.client, job, models, step_sizes(workloads)))
        tuned_in = {task.result.environment for task in tasks}
        notes = list(
            promotion_notes(session.client, target, job.devices or request.devices, tuned_in)
        )
    job_report.report(
        job, tasks, as_json, workload.layers, estimates=[each.as_json() for each in outcomes]
    )
    for outcome in () if as_json else outcomes:
        output.say("")
        step_report.print_steps(*outcome)
    for model in models if outcomes else ():
        step_report.warn_of_left_out(model)
    for note in notes:
        output.warn(note)
    job_report.exit_unless_succeeded(job)


def _store(client: Client, model: Model) -> None:
    """The job is worth following even if the service refuses the model."""
    layers = (
        pb.ModelLayer(
            name=fitted_text(layer.name),
            count=layer.count,
            one_token=encode_problem(layer.one_token),
            expert_ranks=layer.expert_ranks,
        )
        for layer in model.layers
    )
    try:
        request = pb.AddModelRequest(name=fitted_text(model.name), layers=layers)
        client.service.call("AddModel", request)
    except ServiceError as error:
        output.warn(f"note: the dashboard will have no page for {model.name}: {error}")


def _outcomes(
    client: Client, job: pb.Job, models: Sequence[Model], tokens: Sequence[int]
) -> Iterator[_Outcome]:
    for device in job.devices if models and tokens else ():
        index = step_report.stored_results(client, device, models)
        for model in models:
            try:
                steps = [estimate_step(model, count, index) for count in tokens]
            except InfeasibleSpec as error:
                output.warn(f"note: {model.name} has no estimate on {device}: {error}")
            else:
                yield _Outcome(model, index.device, steps)


def _local_classes() -> list[str]:
    from gemmtune_kernels.runtime.devices import list_gpus

    return sorted({gpu.device_class.name for gpu in list_gpus()})
