"""The hot path. A call whose signature is known costs one dictionary lookup and one launch."""

from typing import Any

from gemmtune._local import Local
from gemmtune._router import Router
from gemmtune._signature import Signature, Storage
from gemmtune._site import Site, make_site
from gemmtune._weight_table import WeightTable
from gemmtune_kernels.arguments import MatrixParam, Operands, ScaleParam
from gemmtune_kernels.dtypes import Element
from gemmtune_kernels.errors import InvalidProblem
from gemmtune_kernels.layout import MAX_ALIGNMENT_BYTES, Activation
from gemmtune_kernels.runtime.arrays import TORCH, ArrayView, framework_of, view_of
from gemmtune_kernels.weights import (
    Fp8Activations,
    Int4Weight,
    QuantisedWeight,
    quantise_activations,
)

Array = Any
"""A CuPy array or a PyTorch tensor."""
Extras = tuple[Array, Array, Array, Array, Array, Array]
"""bias, channel_scale, c, out, offsets and indices. Each may be None."""
Options = tuple[str | None, object, bool, bool]
"""epilogue, out_dtype, batch_invariant and allow_tf32."""

_MAX_SITES = 1 << 14
_MISALIGNMENT = MAX_ALIGNMENT_BYTES - 1
_PLAIN, _IN_TABLE = Storage(), Storage(in_table=True)
_NO_SCALES = ScaleParam()
_PREPARED_WEIGHTS = (QuantisedWeight, WeightTable)


class Dispatcher:
    def __init__(self, local: Local) -> None:
        self._sites: dict[tuple[object, ...], Site] = {}
        self.router = Router(local, on_eviction=self._sites.clear)

    def multiply(
        self, x: Any, w: Any, extras: Extras, options: Options, alpha: float, beta: float, pdl: bool
    ) -> Array:
        """Every operation here is paid by every call: benchmarks/dispatch.py measures them."""
        if isinstance(w, _PREPARED_WEIGHTS):
            b, b_address, v, storage = _describe_weights(w, options[0])
        else:
            b = framework_of(w).view(w)
            b_address, v, storage = b[0], _NO_SCALES, _PLAIN
        if type(x) is Fp8Activations:
            framework = framework_of(x.data)
            a, u = _describe_activations(x, storage)
        else:
            framework = framework_of(x)
            a, u = framework.view(x), _NO_SCALES
            if a[3] is Element.E4M3:
                raise InvalidProblem("FP8 tokens need their scales: pass gemmtune.Fp8Activations")
            if framework is TORCH and TORCH.module.is_grad_enabled():
                refuse_gradients(x, w, *extras)

        # A `Signature`, spelt in plain tuples since they are quicker to make.
        a_address, a_shape, a_strides, a_dtype, ordinal = a
        key = [(a_address & _MISALIGNMENT, a_shape, a_strides, a_dtype, ordinal), _blur(b)]
        addresses = []
        for array in extras:
            if array is None:
                key.append(None)
                addresses.append(0)
            else:
                view = framework_of(array).view(array)
                key.append(_blur(view))
                addresses.append(view[0])
        signature = (*key, storage, *options)
        site = self._sites.get(signature) or self._add_site(signature)
        route, m, a_stride, b_stride, c_stride, d_stride, quantiser, out_shape, out_dtype, _ = site
        if route is None:
            return self._without_launch(site, x, w, extras, options, alpha, beta)

        bias, channel_scale, c_address, d_address, offsets, indices = addresses
        out = extras[3]
        if out is None:
            out = framework.empty(out_shape, out_dtype, ordinal)
            d_address = out.data_ptr() if framework is TORCH else out.data.ptr
        elif d_address == a_address:
            raise InvalidProblem("out cannot be x: the product is written while x is read")
        stream = framework.stream(ordinal)
        if quantiser:
            self.router.load(quantiser, ordinal, stream)
            rows = x if len(a_shape) == 2 else x.reshape(m, a_shape[-1])
            quantised = quantise_activations(rows, w.scaling, pdl=pdl)
            (a_address, a_stride, _, _), u = quantised.matrix_param(), quantised.scale_param()

        operands = Operands(
            m=m,
            a=MatrixParam(a_address, a_stride, offsets, indices),
            b=MatrixParam(b_address, b_stride),
            d=MatrixParam(d_address, d_stride, offsets),
            u=u,
            v=v,
            bias=bias,
            channel_scale=channel_scale,
            alpha=alpha,
            beta=beta,
        )
        if beta:
            if not c_address:
                raise InvalidProblem(f"beta is {beta}, but there is no c to add")
            operands.c = MatrixParam(c_address, c_stride)
        route.launch(operands, stream, pdl)
        return out

    def _add_site(self, key: tuple[Any, ...]) -> Site:
        views = (view and ArrayView(*view) for view in key[:8])
        site = make_site(Signature._make((*views, *key[8:])), self.router)
        if len(self._sites) >= _MAX_SITES:
            self._sites.clear()
        self._sites[key] = site
        return site

    def _without_launch(
        self,
        site: Site,
        x: Any,
        w: Any,
        extras: Extras,
        options: Options,
        alpha: float,
        beta: float,
    ) -> Array:
        """Either D is empty, or the call must be made again on packed copies."""
        arguments = dict(zip(Signature._fields, (x, w, *extras), strict=False))
        out = arguments["out"]
        if not site.copies:
            like = x.data if type(x) is Fp8Activations else x
            return out if out is not None else empty_beside(like, site.out_shape, site.out_dtype)
        for name, dtype in site.copies.items():
            original = arguments[name]
            if isinstance(original, QuantisedWeight | Fp8Activations):
                raise InvalidProblem(f"{name} is quantised, so its rows must be contiguous")
            into_out = name == "c" and out is not None  # Only D is sure to lie as D does.
            arguments[name] = out if into_out else empty_beside(original, original.shape, dtype)
            arguments[name][...] = original
        x, w, *rest = arguments.values()
        # Without PDL, which would read the weights while they are still being copied.
        return self.multiply(x, w, tuple(rest), options, alpha, beta, pdl=False)


def empty_beside(array: Array, shape: tuple[int, ...], dtype: str) -> Array:
    return framework_of(array).empty(shape, dtype, view_of(array).ordinal)


def refuse_gradients(*arrays: Array) -> None:
    for array in arrays:
        if array is not None and getattr(array, "requires_grad", False):
            raise InvalidProblem(
                "gemmtune is for inference and computes no gradients: "
                "call it under torch.inference_mode() or torch.no_grad()"
            )


def _blur(view: ArrayView) -> Any:
    address, shape, strides, dtype, ordinal = view
    return address & _MISALIGNMENT, shape, strides, dtype, ordinal


def _describe_activations(x: Fp8Activations, storage: Storage) -> tuple[ArrayView, ScaleParam]:
    if x.scaling != storage.scaling:
        theirs = f"{storage.scaling} scales" if storage.scaling else "no FP8 scales"
        raise InvalidProblem(f"x has FP8 {x.scaling} scales, but w has {theirs}")
    return view_of(x.data)._replace(dtype=Element.E4M3), x.scale_param()


def _describe_weights(w: Any, epilogue: str | None) -> tuple[ArrayView, int, ScaleParam, Storage]:
    if isinstance(w, WeightTable):
        return w.view, w.address, _NO_SCALES, _IN_TABLE
    w.check_epilogue(epilogue == Activation.GATED_SILU)
    address, shape, strides, _, ordinal = view_of(w.data)
    if isinstance(w, Int4Weight):
        leading = len(shape) - 1
        shape, strides = (*shape[:leading], w.n, w.k), (w.n * w.k, w.k, 1)[1 - leading :]
        view = ArrayView(address, shape, strides, Element.U4, ordinal)
        return view, address, _NO_SCALES, Storage(False, w.group_size, None, w.a_dtype)
    view = ArrayView(address, shape, strides, Element.E4M3, ordinal)
    return view, address, w.scale_param(), Storage(False, None, w.scaling)
