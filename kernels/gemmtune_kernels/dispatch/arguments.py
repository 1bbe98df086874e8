"""The arguments of a multiplication, grouped by how often they change."""

from typing import Any, NamedTuple

from gemmtune_kernels.formats.dense import DenseWeight
from gemmtune_kernels.formats.fp8_activations import Fp8Activations
from gemmtune_kernels.formats.weight import Weight
from gemmtune_kernels.values.arguments import ChoicesParam
from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_kernels.values.layout import GATED_ACTIVATIONS, Activation, GateUp, parse_choice

Array = Any
"""A CuPy array or a PyTorch tensor."""


class Parameters(NamedTuple):
    """A layer's arrays."""

    w: Array | Weight
    bias: Array | None = None
    channel_scale: Array | None = None

    def arrays(self, out: Array | None) -> dict[str, list[Array]]:
        """Of the many matrices that a table points to, only those that `out` may overlap."""
        weight = as_weight(self.w)
        vectors = {"bias": self.bias, "channel_scale": self.channel_scale}
        given = {name: [array] for name, array in vectors.items() if array is not None}
        return {"w": weight.arrays() if out is None else weight.arrays_near(out), **given}


class Options(NamedTuple):
    """What a layer does with them. `Client.linear` describes each."""

    epilogue: str | None = None
    gate_up: str | None = None
    out_dtype: object = None
    batch_invariant: bool = False
    allow_tf32: bool = False
    pdl: bool | None = False
    """None stands for `Operands.sets_up_early`."""

    @property
    def activation(self) -> Activation:
        try:
            return Activation(self.epilogue or Activation.NONE)
        except ValueError:
            known = ", ".join((Activation.GELU, *GATED_ACTIVATIONS))
            message = f"epilogue must be one of {known}, not {self.epilogue!r}"
            raise InvalidProblem(message) from None


class Extras(NamedTuple):
    """What a call may bring besides its tokens."""

    out: Array | None = None
    c: Array | None = None
    offsets: Array | None = None
    indices: Array | None = None
    alpha: float = 1.0
    beta: float = 0.0
    choices: ChoicesParam | None = None
    """From `Experts`. A call sorts them into `offsets` and `indices` if they have `positions`."""


NO_EXTRAS = Extras()


def extras_of(
    out: Array | None,
    c: Array | None,
    offsets: Array | None,
    indices: Array | None,
    alpha: float,
    beta: float,
    choices: ChoicesParam | None = None,
) -> Extras:
    """A caller's arguments. Without a beta, c is not read."""
    if beta and c is None:
        raise InvalidProblem(f"beta is {beta}, but there is no c to add")
    return Extras(out, c if beta else None, offsets, indices, float(alpha), float(beta), choices)


def parameters_of(
    w: Array | Weight, bias: Array | None, channel_scale: Array | None = None
) -> Parameters:
    """A caller's arguments. Where they name no bias, the weight's own applies."""
    return Parameters(w, getattr(w, "bias", None) if bias is None else bias, channel_scale)


def inputs_of(x: Array, parameters: Parameters, extras: Extras) -> dict[str, list[Array]]:
    """Every array that a call reads, under the name of its argument."""
    inputs = {"x": [x.data, x.scales] if isinstance(x, Fp8Activations) else [x]}
    others = {"c": extras.c, "offsets": extras.offsets, "indices": extras.indices}
    given = {name: [array] for name, array in others.items() if array is not None}
    return inputs | parameters.arrays(extras.out) | given


def as_weight(w: Array | Weight) -> Weight:
    return w if isinstance(w, Weight) else DenseWeight(w)


def gate_up_layout(weight: Weight, options: Options) -> GateUp | None:
    """The order of gate and up, which has no default: a wrong guess would give wrong numbers."""
    named = parse_choice("gate_up", options.gate_up, GateUp) if options.gate_up else None
    if options.activation not in GATED_ACTIVATIONS:
        if named or weight.gate_up:
            raise InvalidProblem(
                "the weight holds gate and up, so it needs epilogue='gated_silu' or another gate"
            )
        return None
    if named and weight.gate_up not in (None, named):
        raise InvalidProblem(f"the weight's gate and up are {weight.gate_up}, not {named}")
    if not (named or weight.gate_up):
        raise InvalidProblem(
            f"{options.activation} must know how the weight holds gate and up: pass "
            "gate_up='concatenated' for [gate; up] or gate_up='interleaved' (layout= for "
            "experts), or make the weight with interleave_gate_up"
        )
    return named or weight.gate_up
