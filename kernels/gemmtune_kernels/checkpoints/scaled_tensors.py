"""An FP8 or int8 layer's tensors, as checkpoints store them."""

from typing import Any, TypeVar

from gemmtune_kernels.formats.fp8 import Fp8Weight
from gemmtune_kernels.formats.matrices import require_array, require_weight_shape, type_name
from gemmtune_kernels.formats.scaled import ScaledWeight, Tokens, parse_scaling, scales_shape
from gemmtune_kernels.formats.workbench import Workbench, workbench
from gemmtune_kernels.values.errors import InvalidProblem
from gemmtune_kernels.values.layout import Scaling

_Weight = TypeVar("_Weight", bound=ScaledWeight)

_E8M0_NAN = 255
_FP32_MANTISSA_BITS = 23


def from_fp8(
    weight: Any,
    scales: Any,
    *,
    scaling: str | None = None,
    activations: str | None = None,
    input_scale: Any = None,
) -> Fp8Weight:
    """An e4m3 weight [n, k] or [experts, n, k], and the scales that it is to be multiplied by.

    Args:
        scales: Floats or e8m0. Checkpoints call them `weight_scale`, or `weight_scale_inv`.
        scaling: What each scale covers. By default their shape tells.
        activations: One of `Tokens`. By default `static` if there is an `input_scale`, and
            otherwise `unquantised`, which adds no error to any checkpoint.
        input_scale: The one scale of static activations, or one for each expert.
    """
    return scaled_weight(Fp8Weight, weight, scales, scaling, activations, input_scale)


def scaled_weight(
    kind: type[_Weight],
    weight: Any,
    scales: Any,
    scaling: str | None,
    activations: str | None,
    input_scale: Any,
) -> _Weight:
    """`from_fp8`, for either type of weight."""
    kind.format.require_elements("the weight", weight)
    require_weight_shape("the weight", weight)
    require_array("scales", scales)
    *experts, n, k = weight.shape
    found = _scaling_of(tuple(scales.shape), tuple(weight.shape), scaling)
    with workbench(weight) as bench:
        if type_name(scales) == "float8_e8m0fnu":
            scales = _powers_of_two(bench, scales)
        values = bench.take_floats("scales", scales).reshape(*experts, *scales_shape(found, n, k))
        if experts and getattr(input_scale, "shape", None) in ((*experts,), (*experts, 1)):
            # Experts share their quantised tokens, and only the largest scale clips none of them.
            input_scale = float(bench.take_floats("input_scale", input_scale).max())
        loaded = kind(bench.give(bench.take(weight)), bench.give(values), found, Tokens.UNQUANTISED)
    usual = Tokens.UNQUANTISED if input_scale is None else Tokens.STATIC
    return loaded.with_activations(activations or usual, input_scale).padded()


def decode_exponents(scales: Any) -> Any:
    """Scales of a checkpoint that says they are e8m0, which it may store as uint8, or widened."""
    if type_name(scales) != "uint8":
        return scales
    with workbench(scales) as bench:
        return _powers_of_two(bench, scales)


def _powers_of_two(bench: Workbench, scales: Any) -> Any:
    """e8m0 is the exponent field of fp32, except that 0 stands for 2⁻¹²⁷, which is subnormal."""
    exponents = bench.take(scales).reshape(-1).astype("int32")
    if (exponents == _E8M0_NAN).any():
        raise InvalidProblem("scales must not hold NaN or infinity")
    bits = bench.xp.maximum(exponents << _FP32_MANTISSA_BITS, 1 << _FP32_MANTISSA_BITS - 1)
    return bench.give(bits.view("float32").reshape(tuple(scales.shape)))


def _scaling_of(
    shape: tuple[int, ...], weight_shape: tuple[int, ...], scaling: str | None
) -> Scaling:
    *experts, n, k = weight_shape
    rows, columns = scales_shape(Scaling.BLOCK, n, k)
    stored_shapes: dict[Scaling, list[tuple[int, ...]]] = {
        Scaling.BLOCK: [(rows, columns), (rows, 1, columns, 1)],  # The second is ModelOpt's.
        Scaling.TENSOR: [(), (1,), (1, 1)],
        Scaling.CHANNEL: [(n,), (n, 1)],
    }
    choices = list(stored_shapes) if scaling is None else [parse_scaling(scaling)]
    for choice in choices:
        if any(shape == (*experts, *stored) for stored in stored_shapes[choice]):
            return choice
    expected = ", ".join(f"{[*experts, *stored_shapes[each][0]]} ({each})" for each in choices)
    raise InvalidProblem(f"the scales of a {n}×{k} weight have shape {list(shape)}, not {expected}")
