"""A mixture-of-experts feed-forward: sort, gate and up, down, weighted sum."""

from collections.abc import Callable
from itertools import chain
from typing import Self

from gemmtune_kernels.dispatch import routing
from gemmtune_kernels.dispatch.arguments import Array, Options, Parameters, as_weight
from gemmtune_kernels.dispatch.dispatcher import Dispatcher
from gemmtune_kernels.dispatch.layer import Layer
from gemmtune_kernels.dispatch.memory_checks import refuse_overlap
from gemmtune_kernels.dispatch.preparation import problem_of
from gemmtune_kernels.formats.fp8_activations import Fp8Activations
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.runtime.arrays import framework_of, is_tracing, refuse_gradients, view_of
from gemmtune_kernels.values.dtypes import HALF_ELEMENTS, Element
from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_kernels.values.layout import GATED_ACTIVATIONS, Activation


class Experts:
    """Each token's weighted sum of down(activation(gate(x), up(x))), from `Client.prepare_experts`.

    The host never reads the routing, so a captured graph stays right when it changes.

    `pdl` concerns only the first launch. That lets the rest start once all earlier work has ended,
    so it is always safe for each of those to start beside the one before.
    """

    def __init__(self, gate_up: Layer, down: Layer, expert_map: Array | None) -> None:
        self.gate_up, self.down, self.expert_map = gate_up, down, expert_map
        if is_tracing():
            return
        self._count, both_n, _ = gate_up_shape = _stack_shape("gate_up", gate_up.parameters.w)
        down_count, self._out_n, inner_n = down_shape = _stack_shape("down", down.parameters.w)
        if (down_count, 2 * inner_n) != (self._count, both_n):
            raise InvalidProblem(
                "gate_up must be [experts, 2·inner, k] and down [experts, n, inner], "
                f"not {list(gate_up_shape)} and {list(down_shape)}"
            )
        # The gate sorts the choices, unless it has no outputs and so launches nothing.
        self._routing_of = routing.unsorted if inner_n else routing.route

    @classmethod
    def of(
        cls,
        make_layer: Callable[[Dispatcher, Parameters, Options], Layer],
        dispatcher: Dispatcher,
        gate_up: Parameters,
        down: Parameters,
        options: Options,
        expert_map: Array | None,
    ) -> Self:
        """`make_layer` is `prepare_layer`, or `Layer` itself for a single call."""
        gated = options._replace(epilogue=options.epilogue or Activation.GATED_SILU.value)
        if gated.activation not in GATED_ACTIVATIONS:
            known = ", ".join(GATED_ACTIVATIONS)
            raise InvalidProblem(f"experts' epilogue must be one of {known}, not {gated.epilogue}")
        behind_gate = gated._replace(epilogue=None, gate_up=None, pdl=True)
        return cls(
            make_layer(dispatcher, gate_up, gated),
            make_layer(dispatcher, down, behind_gate),
            expert_map,
        )

    def __call__(
        self,
        x: Array,
        topk_ids: Array,
        topk_weights: Array,
        *,
        out: Array | None = None,
        check: bool = False,
    ) -> Array:
        """Queue it on the current stream. See `Client.expert_feed_forward`."""
        if check:
            count, _, _ = _stack_shape("down", self.down.parameters.w)  # Tracing sets no `_count`.
            routing.check_expert_ids(topk_ids, count, self.expert_map)
        if is_tracing():
            return self.down.dispatcher.ops().experts(self, x, topk_ids, topk_weights, out)

        framework, (_, shape, _, dtype, ordinal) = framework_of(x), view_of(x)
        choices = view_of(topk_ids).shape
        if dtype not in HALF_ELEMENTS or len(shape) != 2:
            raise InvalidProblem(f"x must be bf16 or fp16 [tokens, k], not {dtype} {list(shape)}")
        if len(choices) != 2 or choices[0] != shape[0]:
            raise InvalidProblem(f"topk_ids must be [{shape[0]}, top_k], not {list(choices)}")
        if framework.is_grad_enabled():
            refuse_gradients(topk_weights)
        if out is None:
            out = framework.empty((shape[0], self._out_n), dtype, ordinal)
        else:
            self._check_out(out, dtype, topk_weights)
        if not shape[0]:
            return out

        element = Element(dtype)
        down = self._down_for(element)
        down.dispatcher.load(routing.kernels(element), ordinal, framework.stream(ordinal))
        rows = self._routing_of(topk_ids, self._count, expert_map=self.expert_map)
        inner = self.gate_up(x, offsets=rows.offsets, indices=rows.indices, _choices=rows.choices)
        outputs = down(inner, offsets=rows.offsets, _choices=rows.choices._replace(positions=0))
        return routing.weighted_sum(outputs, rows, topk_weights, out, pdl=True)

    def problems(self, element: Element) -> tuple[Problem, Problem]:
        """What it launches for tokens of this type, where m is one for each token's each choice."""
        gate_up = problem_of(self.gate_up, element, gathered=True)
        return gate_up, problem_of(self._down_for(element), element)

    def _down_for(self, element: Element) -> Layer:
        if (rows := routing.row_element(element)) is element:
            return self.down
        down = self.down
        return Layer(down.dispatcher, down.parameters, down.options._replace(out_dtype=rows))

    def _check_out(self, out: Array, dtype: str, topk_weights: Array) -> None:
        """It may be x, which has been read by the time the sum is written."""
        if (found := view_of(out).dtype) != dtype:
            raise InvalidProblem(f"out must be {dtype}, as x is, not {found}")
        inputs = {"topk_weights": [topk_weights]}
        for name, layer in (("gate_up", self.gate_up), ("down", self.down)):
            inputs[name] = list(chain(*layer.parameters.arrays(out).values()))
        refuse_overlap(out, inputs)


def check_routing(x: Array, w: object, offsets: Array, indices: Array | None) -> None:
    """Raise InvalidProblem for the first bad offset or index. This synchronises."""
    source_rows = x.m if isinstance(x, Fp8Activations) else len(x)
    experts, _, _ = _stack_shape("w", w)
    routing.check_offsets(offsets, experts, source_rows if indices is None else len(indices))
    if indices is not None:
        routing.check_indices(indices, source_rows, offsets)


def _stack_shape(name: str, w: object) -> tuple[int, ...]:
    shape = as_weight(w).view().shape
    if len(shape) != 3:
        raise InvalidProblem(f"{name} must be [experts, n, k], not {list(shape)}")
    return shape
