"""Where the microseconds of a few short launches go, by the GPU's own clock in every block.

    python -m benchmarks.timeline [NxK ...] [--m 16] [--dtype TYPE] [--pdl] [--back-to-back]

The layers run in turn, in one CUDA graph, each with the cost model's `hopper_small` kernel and with
its weights cold. A small kernel of PyTorch's stands before each, as a norm would.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace

import numpy
import torch

from benchmarks.kernels.suite import LLAMA_8B
from gemmtune import Problem
from gemmtune_kernels.backends.families.planned import PlannedKernel
from gemmtune_kernels.planning.context import Context, Limits
from gemmtune_kernels.runtime import devices, functions
from gemmtune_kernels.runtime.driver import call
from gemmtune_kernels.search.record import layer_shape
from gemmtune_kernels.values.plan import KernelSource
from gemmtune_kernels.verify.trial import Trial

EVENTS = ("entry", "first byte", "last byte", "summed", "exit")
"""As `cuda/hopper/timeline.cuh` numbers them."""
WARPS = 32
PASSES = 4
"""Through all the layers. Each pass overwrites the marks of the one before."""
SMALL_ONLY = Limits(families=("hopper_small",))


def marked(source: KernelSource, blocks: int, place: int) -> KernelSource:
    """A module has one array of marks, so `place` keeps even equal layers from sharing one."""
    macros = (("TIMELINE_BLOCKS", blocks), ("TIMELINE_PLACE", place))
    return replace(source, defines=(*source.defines, *macros))


class MarkedLayer:
    def __init__(self, problem: Problem, place: int) -> None:
        context = Context(devices.gpu_info().device_class, problem)
        self.problem = problem
        self.spec = context.estimate(SMALL_ONLY)
        plan = context.plan(self.spec)
        self._blocks = plan.grid.blocks(problem.m)
        self._source = marked(plan.source, self._blocks, place)
        self._kernel = PlannedKernel(replace(plan, source=self._source), self.spec)
        self._trial = Trial(problem)
        self._rotation = [self._trial.operands(copy) for copy in range(self._trial.copies)]

    def launch(self, turn: int, pdl: bool) -> None:
        operands = self._rotation[turn % len(self._rotation)]
        self._kernel.launch(operands, torch.cuda.current_stream().cuda_stream, pdl=pdl)

    def marks(self) -> numpy.ndarray:
        """[blocks, events + 1, warps], with zeros where a warp makes no mark."""
        module = call("cuFuncGetModule", functions.load(self._source, 0).handle)
        address, size_bytes = call("cuModuleGetGlobal", module, b"timeline_marks")
        marks = numpy.empty((self._blocks, len(EVENTS) + 1, WARPS), numpy.int64)
        call("cuMemcpyDtoH", marks.ctypes.data, address, size_bytes)
        return marks


def block_times_ns(marks: numpy.ndarray) -> numpy.ndarray:
    """[blocks, events]. A block begins with its first warp, and ends with its last."""
    times = numpy.ma.masked_equal(marks[:, : len(EVENTS)], 0)
    begun = EVENTS.index("first byte") + 1
    return numpy.hstack([times[:, :begun].min(axis=2).data, times[:, begun:].max(axis=2).data])


def cells(marks: numpy.ndarray, origin_ns: int) -> list[str]:
    blocks_on_sms = numpy.unique(marks[:, -1, 0], return_counts=True)[1]
    spreads_us = numpy.percentile(block_times_ns(marks) - origin_ns, (0, 50, 100), axis=0) / 1e3
    return [
        f"{len(marks)} on {len(blocks_on_sms)} SMs, at most {blocks_on_sms.max()} on one",
        *(" / ".join(f"{time_us:.1f}" for time_us in spread) for spread in spreads_us.T),
    ]


def run(layers: Sequence[MarkedLayer], pdl: bool, back_to_back: bool) -> None:
    tokens, graph = torch.ones(4096, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for turn in range(PASSES):
            for layer in layers:
                if not back_to_back:
                    tokens.neg_()
                layer.launch(turn, pdl)
    for _ in range(10):  # The clocks must rise first.
        graph.replay()
    torch.cuda.synchronize()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    llama = [(layer.n, layer.k) for layer in LLAMA_8B]
    parser.add_argument("layers", nargs="*", type=layer_shape, default=llama, metavar="NxK")
    parser.add_argument("--m", type=int, default=16)
    parser.add_argument("--dtype", default="w4a16")
    parser.add_argument("--pdl", action="store_true")
    parser.add_argument("--back-to-back", action="store_true", help="leave out the small kernels")
    options = parser.parse_args(argv)
    problems = [Problem(options.m, n, k, options.dtype) for n, k in options.layers]
    layers = [MarkedLayer(problem, place) for place, problem in enumerate(problems)]
    run(layers, options.pdl, options.back_to_back)

    origin_ns = block_times_ns(layers[0].marks()).min()
    print(f"{devices.gpu_info().name}. Times are µs, of the first / median / last block.\n")
    print(f"| problem | kernel | blocks | {' | '.join(EVENTS)} |\n{'|---' * (len(EVENTS) + 3)}|")
    for layer in layers:
        print(f"| {layer.problem} | {layer.spec} | {' | '.join(cells(layer.marks(), origin_ns))} |")


if __name__ == "__main__":
    main()
