"""A client's state, and its methods that need no GPU: tuning, lookups, freezing, snapshots."""

import asyncio
import atexit
import uuid
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from gemmtune._choice.chooser import TableChooser
from gemmtune._errors import InvalidOption
from gemmtune._launching import torch_ops
from gemmtune._service.job import Job
from gemmtune._service.service import FilePath, Service, Tls
from gemmtune._service.snapshots import download_snapshot, upload_snapshot
from gemmtune._table.local import LocalTable
from gemmtune._table.models import model_report
from gemmtune._table.usage import Stats
from gemmtune.protocol.answer import Answer, Constraints
from gemmtune.protocol.batches import batches
from gemmtune.protocol.index import Revision
from gemmtune.protocol.wire import (
    decode_answer,
    encode_constraints,
    encode_enum,
    encode_problem,
)
from gemmtune.v1 import tuner_pb2 as pb
from gemmtune_kernels.backends import family_names
from gemmtune_kernels.dispatch.dispatcher import Dispatcher
from gemmtune_kernels.dispatch.plan_cache import PlanCache
from gemmtune_kernels.planning.context import Limits
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.problem.tuning import Effort
from gemmtune_kernels.runtime.cache import cache_folder
from gemmtune_kernels.runtime.sources import digest
from gemmtune_kernels.values.device import parse_device
from gemmtune_kernels.values.errors import InfeasibleSpec, InvalidProblem

_BULK_TIMEOUT_S = 120.0
"""For calls whose work grows with the request."""
_PROBLEMS_PER_BATCH = 250
"""Each may need an estimate, which takes milliseconds, and other callers' batches take turns."""

_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


class Session:
    def __init__(
        self,
        server: str | None = "localhost:50051",
        *,
        device: str | None = None,
        families: Iterable[str] = (),
        workspace_bytes: int = Limits().workspace_bytes,
        environment: str | None = None,
        token: str | None = None,
        tls: Tls | None = None,
        timeout_s: float = 5.0,
        cache_dir: FilePath | Literal[False] | None = None,
        report_usage: bool = True,
    ) -> None:
        families = listed_names(families)
        if unknown := set(families) - set(family_names()):
            raise InvalidOption(f"unknown family {min(unknown)!r}: use {', '.join(family_names())}")
        if workspace_bytes < 0 or not timeout_s > 0:
            raise InvalidOption(
                "workspace_bytes cannot be negative, and timeout_s must be positive"
            )
        if device:
            parse_device(device)
        limits = Limits(families=tuple(sorted(families)), workspace_bytes=workspace_bytes)
        self._constraints = Constraints(limits, environment or "")
        self._device = device
        self._service = None if server is None else Service(server, token, tls, timeout_s)
        folder = None if cache_dir is False else Path(cache_dir or cache_folder()).expanduser()
        self._local = LocalTable(self._service, device, self._constraints, folder, report_usage)
        plans = PlanCache()
        self._chooser = TableChooser(self._local, on_eviction=plans.clear)
        label = digest(server, device, limits.families, workspace_bytes, environment)[:8]
        self._dispatcher = Dispatcher(self._chooser, plans, label, torch_ops)
        _sessions.add(self)
        # A prepared layer holds the dispatcher, and goes on following the table without its client.
        weakref.finalize(self._dispatcher, self._local.abandon).atexit = False

    @classmethod
    def from_snapshot(
        cls,
        path: FilePath,
        *,
        device: str | None = None,
        families: Iterable[str] = (),
        workspace_bytes: int = Limits().workspace_bytes,
        environment: str | None = None,
    ) -> Self:
        """A frozen client that needs no service."""
        client = cls(
            None,
            device=device,
            families=families,
            workspace_bytes=workspace_bytes,
            environment=environment,
        )
        client._local.load(Path(path))
        return client

    @property
    def service(self) -> Service:
        """Every RPC by name, in `gemmtune.v1` messages: `call`, `pages` and `stream`."""
        if self._service is None:
            raise InvalidOption("this client has no service: make one with an address")
        return self._service

    def tune(
        self,
        problems: Iterable[Problem],
        *,
        devices: Iterable[str] = (),
        effort: str = "default",
        budget_s: float | None = None,
        force: bool = False,
        priority: int = 0,
        labels: Mapping[str, str] | None = None,
        idempotency_key: str = "",
        environment: str | None = None,
    ) -> Job:
        """Queue problems for this client's device, or for `devices`, and return at once.

        Those that have a fresh result of at least this effort are skipped, unless `force` is set.
        """
        if effort not in list(Effort):
            raise InvalidOption(f"unknown effort {effort!r}: use one of {', '.join(Effort)}")
        request = pb.SubmitJobRequest(
            problems=map(encode_problem, checked_problems(problems)),
            devices=listed_names(devices) or listed_names(self._local.device),
            effort=encode_enum(Effort(effort)),
            budget_s=budget_s,
            force=force,
            priority=priority,
            labels=labels,
            idempotency_key=idempotency_key or uuid.uuid4().hex,  # A fork repeats the call.
            environment=environment,
            families=self._constraints.limits.families,
        )
        timeout_s = max(self.service.timeout_s, _BULK_TIMEOUT_S * len(request.problems) / 1e5)
        return self.job(self.service.call("SubmitJob", request, timeout_s=timeout_s).job.id)

    def job(self, job_id: int) -> Job:
        """Attach to a job that anyone has submitted."""
        return Job(job_id, self.service, on_end=self._local.catch_up)

    def best(self, problem: Problem) -> Answer:
        """Ask the service. A client that is frozen, or has no service, asks its table."""
        [problem] = checked_problems([problem])
        if self._service is None or self._local.frozen:
            return self.lookup(problem)
        request = pb.GetBestKernelRequest(
            problem=encode_problem(problem),
            device=self._local.device,
            constraints=encode_constraints(self._constraints.installed_only()),
        )
        return decode_answer(self._service.call("GetBestKernel", request).answer)

    async def best_async(self, problem: Problem) -> Answer:
        """`best`, without blocking the event loop."""
        return await asyncio.to_thread(self.best, problem)

    def best_many(self, problems: Iterable[Problem]) -> list[Answer]:
        """`best` for each, in few calls."""
        wanted = checked_problems(problems)
        if self._service is None or self._local.frozen:
            return list(map(self.lookup, wanted))
        outcomes = []
        for batch in batches(wanted, _PROBLEMS_PER_BATCH):
            request = pb.BatchGetBestKernelsRequest(
                problems=map(encode_problem, batch),
                device=self._local.device,
                constraints=encode_constraints(self._constraints.installed_only()),
            )
            response = self._service.call("BatchGetBestKernels", request, timeout_s=_BULK_TIMEOUT_S)
            outcomes += response.outcomes
        for problem, outcome in zip(wanted, outcomes, strict=True):
            if outcome.error:
                raise InfeasibleSpec(f"{problem}: {outcome.error}")
        return [decode_answer(outcome.answer) for outcome in outcomes]

    def lookup(self, problem: Problem) -> Answer:
        """Answer from the local table at once. A miss is reported in the background."""
        if not isinstance(problem, Problem):
            raise _not_a_problem(problem)
        return self._local.lookup(problem)

    def sync(self) -> None:
        """Bring the table up to date now, unless the service is silent for the client's timeout."""
        self._local.sync()

    def freeze(self, revision: str | int | None = None) -> str:
        """Fix the table at `revision`, or at the present one, which is returned for other ranks."""
        try:
            wanted = None if revision is None else Revision.parse(str(revision))
        except ValueError as error:
            raise InvalidOption(str(error)) from None
        frozen_at = self._local.freeze(wanted, _BULK_TIMEOUT_S)
        self._chooser.reconsider()  # Fallbacks must give way.
        return str(frozen_at or "")

    def digest(self) -> str:
        """Equal in all processes whose tables give the same answers."""
        return self._local.table.digest()

    def stats(self) -> Stats:
        return self._local.usage.stats()

    def report_model(
        self, name: str, modules: Mapping[str, Problem], *, expert_ranks: int = 1
    ) -> None:
        """Tell the service, in the background, which layers make up a model that is served here.

        Args:
            modules: Each GEMM of one step by its path, such as `model.layers.0.mlp.down_proj`,
                with its problem for one token. For experts, m is the number that a token chooses.
            expert_ranks: The GPUs that are given the same tokens, and share out the experts.
        """
        checked_problems(modules.values())
        self._local.report_model(model_report(name, modules, expert_ranks))

    def export_snapshot(self, path: FilePath) -> int:
        """Write the bests and pins of every device, or of the one named; count the bests."""
        return download_snapshot(self.service, self._device or "", Path(path))

    def import_snapshot(self, path: FilePath) -> pb.ImportResultsResponse:
        """Add all of a snapshot to the service's database, or none. Repeating it is harmless."""
        response = upload_snapshot(self.service, Path(path))
        self._local.catch_up()
        return response

    def close(self) -> None:
        """Send the last counts and disconnect. The table, kernels and graphs go on working."""
        self._local.close()

    def __deepcopy__(self, _: object) -> Self:
        """Copies of a model share its connection."""
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@atexit.register
def _close_all() -> None:
    for session in list(_sessions):
        session.close()


def checked_problems(problems: Iterable[Problem] | Problem) -> list[Problem]:
    listed: list[Any] = [problems] if isinstance(problems, Problem | str) else list(problems)
    for problem in listed:
        if not isinstance(problem, Problem):
            raise _not_a_problem(problem)
    return listed


def _not_a_problem(value: object) -> InvalidProblem:
    return InvalidProblem(f"expected a gemmtune.Problem, not {str(value)[:40]!r}")


def listed_names(names: Iterable[str]) -> list[str]:
    """A lone name is one name, not its letters."""
    return list(filter(None, [names] if isinstance(names, str) else names))
