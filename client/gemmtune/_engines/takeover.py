"""Taking a model's layers from its server: which to take, and having their kernels ready."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from importlib import metadata
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gemmtune._engines.graphs import count_replays
from gemmtune._engines.linear import OPTIONS, EngineLinear
from gemmtune._engines.report import Report
from gemmtune._engines.results import Results
from gemmtune._engines.servers import Server
from gemmtune._errors import InvalidOption
from gemmtune.protocol.answer import Source
from gemmtune_kernels.backends import TUNED_FAMILY_NAMES
from gemmtune_kernels.backends.families.cost import is_fitted
from gemmtune_kernels.dispatch.experts import Experts
from gemmtune_kernels.dispatch.preparation import problem_of
from gemmtune_kernels.formats.weight import Weight
from gemmtune_kernels.planning.context import Context, Limits
from gemmtune_kernels.problem.buckets import bucket_m
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.runtime import devices
from gemmtune_kernels.runtime.sources import digest
from gemmtune_kernels.values.dtypes import parse_element
from gemmtune_kernels.values.errors import InfeasibleSpec, InvalidProblem
from gemmtune_kernels.values.layout import Activation

DRAFTER = "drafter."
"""Before the names of a drafter's layers, which may be those of its target's."""

_TUNED_KERNELS = Limits(families=TUNED_FAMILY_NAMES)


class Batches(NamedTuple):
    """The numbers of tokens that a layer will be given."""

    captured: Collection[int]
    most: int

    def to_warm(self) -> list[int]:
        """Any other number takes its bucket's kernel. An odd one may need another than an even."""
        tops = {min(bucket_m(m), self.most) for m in range(1, self.most + 1)}
        return sorted(
            {m for m in self.captured if m <= self.most} | tops | {m - 1 for m in tops} - {0}
        )


class Left(Exception):
    """The server keeps this layer. The message says why."""


class Takeover:
    """One model's, on one rank."""

    def __init__(self, server: Server, results: Results, ordinal: int) -> None:
        self.report = Report()
        self.feeders: dict[nn.Module, Weight] = {}
        """For a layer, the gated weight that we have taken and whose outputs it alone reads."""
        self._server = server
        self._results, self._client, self._ordinal = results, results.client, ordinal
        self._device = devices.gpu_info(ordinal).device_class
        self._problems: dict[Problem, None] = {}
        self._gemms: dict[str, Problem] = {}
        self._expert_ranks = 1
        self._verdicts: dict[tuple[tuple[Problem, ...], int, int], str | None] = {}
        self._elapsed_s = 0.0

    def attempt(self, name: str, take: Callable[[], None]) -> None:
        """`take` may raise `Left`, and must change the model only once it can no longer do so."""
        started = time.perf_counter()
        try:
            if not self._device.has_wgmma:
                raise Left(f"gemmtune has no kernels tuned for sm_{self._device.arch}")
            take()
        except (Left, InvalidProblem) as reason:
            self.report.left[name] = str(reason)
        finally:
            self._elapsed_s += time.perf_counter() - started

    def linear(
        self,
        name: str,
        weight: Weight,
        bias: Tensor | None,
        epilogue: Activation | None,
        dtype: torch.dtype,
        batches: Batches,
    ) -> EngineLinear:
        out_dtype = dtype if weight.activation_scheme else None  # FP8 tokens do not say it.
        layer = self._client.prepare(weight, bias, epilogue, out_dtype=out_dtype, pdl=OPTIONS.pdl)
        problem = problem_of(layer, parse_element(dtype))
        self._take(name, (problem,), batches, rows_per_token=1)
        self._gemms[name] = problem.with_m(1)
        return EngineLinear(layer, dtype)

    def experts(
        self,
        name: str,
        gate_up: Weight,
        down: Weight,
        epilogue: Activation,
        expert_map: Tensor | None,
        dtype: torch.dtype,
        batches: Batches,
        top_k: int,
    ) -> Experts:
        experts = self._client.prepare_experts(
            gate_up, down, epilogue=epilogue, expert_map=expert_map, pdl=OPTIONS.pdl
        )
        forms = experts.problems(parse_element(dtype))
        self._take(name, forms, batches, top_k)
        for part, form in zip(("gate_up_proj", "down_proj"), forms, strict=True):
            self._gemms[f"{name}.{part}"] = form.with_m(top_k)
        if expert_map is not None and not name.startswith(DRAFTER):
            self._expert_ranks = round(len(expert_map) / forms[0].groups)
        return experts

    def digest(self) -> str:
        """Of all that changes the traced graph, for the server's compile cache."""
        return digest(
            metadata.version("gemmtune"),
            self._client._dispatcher.name,
            sorted(self.report.taken.items()),
        )[:16]

    def finish(self, refused: Sequence[str] = ()) -> str:
        """Compile and load every kernel, so that no request waits for one.

        Returns the table, which names the server's calls that are `refused` from now on.
        """
        started, chooser = time.perf_counter(), self._client._chooser
        selections = [chooser.select(problem, self._ordinal) for problem in self._problems]
        chooser.warm(selections)
        for problem in self._problems:
            self._client._dispatcher.load_beside(problem, self._ordinal)
        chooser.is_serving = True

        heading = f"gemmtune {metadata.version('gemmtune')} on {self._device}"
        answers = [selection.answer() for selection in selections]
        elapsed_s = self._elapsed_s + time.perf_counter() - started
        return self.report.table(heading, self._results.origin, answers, elapsed_s, refused)

    def report_use(self, model_name: str) -> None:
        """A service hears of the model, and of graphs that are captured after this call."""
        if self._client._service and self._gemms:
            count_replays()
            gemms = {name: p for name, p in self._gemms.items() if not name.startswith(DRAFTER)}
            with suppress(InvalidOption):  # A model that can have no page is served all the same.
                self._client.report_model(model_name, gemms, expert_ranks=self._expert_ranks)

    def _take(
        self, name: str, forms: tuple[Problem, ...], batches: Batches, rows_per_token: int
    ) -> None:
        """`forms` are the layer's problems, at any m. Layers that are alike are judged once."""
        alike = (forms, batches.most, rows_per_token)
        if alike not in self._verdicts:
            rows = [tokens * rows_per_token for tokens in batches.to_warm()]
            problems = [form.with_m(m) for form in forms for m in rows]
            self._verdicts[alike] = self._objection(forms, problems)
            if not self._verdicts[alike]:
                self._problems |= dict.fromkeys(problems)
        if reason := self._verdicts[alike]:
            raise Left(reason)
        self.report.taken[name] = _described(forms[0])

    def _objection(self, forms: Sequence[Problem], problems: Sequence[Problem]) -> str | None:
        for form in forms:
            try:
                Context(self._device, form).estimate(_TUNED_KERNELS)
            except InfeasibleSpec:
                return f"gemmtune has no tuned kernel for {form.key}"
        answers = [next(self._client._local.table.answers(problem)) for problem in problems]
        raced = {
            problem.key
            for problem, answer in zip(problems, answers, strict=True)
            if answer.source is not Source.ESTIMATED
        }
        for form in forms:
            if not is_fitted(form) and form.key not in raced:
                for problem in problems:  # None will be launched, so only this tells a service.
                    self._client.lookup(problem)
                return f"{form} needs `gemmtune tune MODEL --for {self._server.package}` first"
        slowdowns = {
            (problem.key, answer.measured_m): answer.time_us / answer.baseline_us
            for problem, answer in zip(problems, answers, strict=True)
            if answer.time_us and answer.baseline_us
        }
        if math.prod(slowdowns.values()) > 1:
            mean = math.prod(slowdowns.values()) ** (1 / len(slowdowns))
            return f"the server's own kernel was measured to be {mean:.2f} times as fast"
        return None


def _described(problem: Problem) -> str:
    scales = f" by {problem.scaling}" if problem.scaling else ""
    groups = f" in groups of {problem.group_size}" if problem.group_size else ""
    return problem.dtype + scales + groups + (", gate fused" if problem.gated else "")
