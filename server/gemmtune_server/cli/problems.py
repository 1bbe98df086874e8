"""The arguments by which a command is told its problems."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

import typer

from gemmtune.protocol.limits import MAX_MODEL_GPUS
from gemmtune_kernels.checkpoints.grouping import WHOLE_ROW
from gemmtune_kernels.formats import all_formats, parse_format
from gemmtune_kernels.formats.integers import GROUP_SIZES
from gemmtune_kernels.problem.problem import MAX_EXTENT, Problem
from gemmtune_kernels.values.device import DeviceClass, parse_device
from gemmtune_server.cli.options import BadOptions, comma_separated, option
from gemmtune_server.cli.output import warn
from gemmtune_server.workloads import (
    Integration,
    Options,
    Workload,
    WorkloadError,
    parse_shape,
    read_workloads,
)

_DTYPES = ", ".join(each.name for each in all_formats())


@dataclass(frozen=True)
class OneProblem:
    shape: Annotated[
        list[str],
        typer.Argument(metavar="MxNxK [FIELD=VALUE]", help="Such as 16x4096x4096 bias=1."),
    ]
    dtype: Annotated[str, option("--dtype", f"One of {_DTYPES}.", metavar="TYPE")] = "bf16"

    def read(self) -> Problem:
        return parse_shape(" ".join(self.shape), parse_format(self.dtype).name)


@dataclass(frozen=True)
class Workloads:
    workloads: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="WORKLOAD",
            help="MxNxK, a model's folder or Hub id, a shape list or a TunableOp file.",
        ),
    ] = None
    dtype: Annotated[
        str | None,
        option("--dtype", f"Of a model, and of shapes without one: {_DTYPES}.", metavar="TYPE"),
    ] = None
    group_size: Annotated[
        int | None,
        option("--group-size", "Of integers: 32, 64, 128, or -1 for whole rows.", metavar="N"),
    ] = None
    integration: Annotated[
        Integration | None, option("--for", "List just what this launches for a model.")
    ] = None
    m: Annotated[list[str] | None, option("--m", "A model's token counts.", metavar="1,16,256")] = (
        None
    )
    max_tokens: Annotated[
        int | None, option("--max-tokens", "Or each bucket of m up to this.", min=1, max=MAX_EXTENT)
    ] = None
    tp: Annotated[int, option("--tp", "Tensor-parallel GPUs.", min=1, max=MAX_MODEL_GPUS)] = 1
    ep: Annotated[int, option("--ep", "Expert-parallel GPUs.", min=1, max=MAX_MODEL_GPUS)] = 1
    unfused: Annotated[bool, option("--unfused", "Keep q, k, v, gate and up apart.")] = False
    epilogues: Annotated[
        bool, option("--epilogues/--no-epilogues", "Fold the MLP's activation into its GEMM.")
    ] = True

    def read(self, devices: Iterable[str] = ()) -> Workload:
        """Reports what it had to skip or assume, and raises if nothing is left."""
        if not self.workloads:
            raise BadOptions("no workload: give MxNxK, a file or a model folder")
        workload = self.on_cards(devices)
        skipped = list(workload.skipped)
        if not workload.layers and len(skipped) == 1:
            raise WorkloadError(skipped[0])
        for line in skipped:
            warn(f"skipped {line}")
        for line in workload.notes:
            warn(f"note: {line}")
        if not workload.layers:
            raise WorkloadError("nothing in the workload became a problem")
        return workload

    def on_cards(self, devices: Iterable[str]) -> Workload:
        """What these cards launch, which for an FP8 model depends on their FP8 units."""
        cards = list(dict.fromkeys(map(parse_device, filter(None, devices))))
        first = read_workloads(self.workloads or (), self._options(next(iter(cards), None)))
        for card in cards[1:] if first.models else ():
            if read_workloads(self.workloads or (), self._options(card)).layers != first.layers:
                raise BadOptions(
                    f"the model's problems on {cards[0]} are not those on {card}, since only one "
                    "can take FP8 tokens: run the command for each, with --device"
                )
        return first

    def _options(self, device: DeviceClass | None) -> Options:
        counts = comma_separated(self.m)
        if not all(text.isdecimal() and len(text) < 20 for text in counts):
            raise BadOptions(f"--m takes whole numbers such as 1,16, not {','.join(counts)[:40]!r}")
        if self.group_size not in (None, *GROUP_SIZES, WHOLE_ROW):
            raise BadOptions(f"--group-size must be 32, 64, 128 or -1, not {self.group_size}")
        return Options(
            dtype=parse_format(self.dtype).name if self.dtype else None,
            m=tuple(map(int, counts)),
            max_tokens=self.max_tokens,
            group_size=self.group_size,
            integration=self.integration,
            device=device,
            tensor_parallel=self.tp,
            expert_parallel=self.ep,
            fuse_projections=not self.unfused,
            fuse_activations=self.epilogues,
        )
