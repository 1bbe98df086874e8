"""The client: a session with the service, and the launching of what it answers."""

from collections.abc import Iterable
from typing import Any

from gemmtune._session import Session, checked_problems
from gemmtune.protocol.answer import Answer
from gemmtune_kernels.dispatch.arguments import NO_EXTRAS, Array, Options, extras_of, parameters_of
from gemmtune_kernels.dispatch.experts import Experts, check_routing
from gemmtune_kernels.dispatch.launching import multiply
from gemmtune_kernels.dispatch.layer import Layer
from gemmtune_kernels.dispatch.preparation import prepare_layer
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.runtime import devices


class Client(Session):
    """Tunes GEMMs, looks up their kernels and launches them. Threads may share it.

    Making one does no I/O, and launching never waits for the network.

    Args:
        server: `HOST:PORT`, or None for a client that only estimates.
        device: A card (`h100`), an architecture or a class. The default is this process's current
            GPU; without one, or given `""`, the only class that the service knows.
        families: The kernel families that may be launched, and may win in `tune`; all if empty.
        workspace_bytes: The most scratch memory that a kernel may ask for.
        environment: Prefer results from this worker environment to the current one's.
        token: A bearer token.
        tls: Given, the connection is encrypted.
        timeout_s: For each call to the service.
        cache_dir: Where the table is kept for when the service is away; False for nowhere.
        report_usage: Whether the service hears of hits and misses, and so tunes the misses.
    """

    def prepare(
        self,
        w: Any,
        bias: Array | None = None,
        epilogue: str | None = None,
        gate_up: str | None = None,
        *,
        channel_scale: Array | None = None,
        out_dtype: object = None,
        batch_invariant: bool = False,
        allow_tf32: bool = False,
        pdl: bool | None = None,
    ) -> Layer:
        """Check a layer once, to call it often as `layer(x)`. See `linear` for the arguments.

        The layer keeps the arrays alive and reads them in place. It copies only a weight that no
        kernel can read as it lies, such as a 4-bit one whose gate and up are concatenated.

        Unless `pdl` is given, its kernel may start beside the previous one, but reads nothing yet.
        """
        options = Options(epilogue, gate_up, out_dtype, batch_invariant, allow_tf32, pdl)
        return prepare_layer(self._dispatcher, parameters_of(w, bias, channel_scale), options)

    def prepare_experts(
        self,
        gate_up: Any,
        down: Any,
        *,
        epilogue: str = "gated_silu",
        layout: str | None = None,
        expert_map: Array | None = None,
        gate_up_bias: Array | None = None,
        down_bias: Array | None = None,
        batch_invariant: bool = False,
        pdl: bool | None = None,
    ) -> Experts:
        """`prepare` for `expert_feed_forward`: call it as `experts(x, topk_ids, topk_weights)`."""
        options = Options(epilogue, layout, batch_invariant=batch_invariant, pdl=pdl)
        parameters = parameters_of(gate_up, gate_up_bias), parameters_of(down, down_bias)
        return Experts.of(prepare_layer, self._dispatcher, *parameters, options, expert_map)

    def linear(
        self,
        x: Any,
        w: Any,
        bias: Array | None = None,
        *,
        out: Array | None = None,
        epilogue: str | None = None,
        gate_up: str | None = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        c: Array | None = None,
        channel_scale: Array | None = None,
        out_dtype: object = None,
        batch_invariant: bool = False,
        allow_tf32: bool = False,
        pdl: bool | None = False,
    ) -> Array:
        """epilogue((alpha · x @ w.T + beta · c) · channel_scale + bias), on the current stream.

        Args:
            x: [..., k], a CuPy array or a PyTorch tensor; or `Fp8Activations`.
            w: [n, k], an array or a weight, such as `load_weight` gives.
            bias, channel_scale: [n]. The bias is by default the weight's own, if it has one.
            out: Where to write. It may be `c`. Any other overlap with an argument is refused.
            epilogue: `gelu`; or `gated_silu`, `gated_gelu` or `clamped_swiglu`, which halve n.
            gate_up: For those three, unless the weight says so itself: `concatenated` for the
                rows [gate; up], or `interleaved`. The bias and channel scales lie the same way.
            out_dtype: That of `out`, or else of `x`, by default; or fp32.
            batch_invariant: Give each row the same bits, whatever else is in the batch.
            allow_tf32: Let fp32 operands be rounded to tf32.
            pdl: Start before the previous kernel ends, where that pays. No earlier kernel may be
                writing `w`. With None an early start reads nothing yet, so any kernel may be.
        """
        # Spelt out, since `parameters_of` and `Options` would slow every call.
        parameters = (w, getattr(w, "bias", None) if bias is None else bias, channel_scale)
        options = (epilogue, gate_up, out_dtype, batch_invariant, allow_tf32, pdl)
        extras = NO_EXTRAS
        if not (out is c is None and alpha == 1.0 and not beta):
            extras = extras_of(out, c, None, None, alpha, beta)
        return multiply(self._dispatcher, x, parameters, options, extras)

    def grouped_linear(
        self,
        x: Any,
        w: Any,
        offsets: Array,
        *,
        indices: Array | None = None,
        bias: Array | None = None,
        out: Array | None = None,
        epilogue: str | None = None,
        gate_up: str | None = None,
        alpha: float = 1.0,
        channel_scale: Array | None = None,
        out_dtype: object = None,
        batch_invariant: bool = False,
        pdl: bool | None = False,
        check: bool = False,
    ) -> Array:
        """`linear` for every expert in one launch. Rows from `offsets[-1]` on are not written.

        Args:
            x: [rows, k].
            w: [experts, n, k], an array or a quantised weight; or a `WeightTable`.
            offsets: int32 [experts + 1]. Expert e has output rows offsets[e] to offsets[e + 1].
            indices: int32. Output row r reads x[indices[r]], rather than x[r].
            bias, channel_scale: [experts, n].
            check: Synchronise and name a bad offset or index. Otherwise the kernel keeps them
                within the arrays, and the rows that they concern hold anything.
        """
        if check:
            check_routing(x, w, offsets, indices)
        options = Options(epilogue, gate_up, out_dtype, batch_invariant, pdl=pdl)
        extras = extras_of(out, None, offsets, indices, alpha, 0.0)
        return multiply(self._dispatcher, x, parameters_of(w, bias, channel_scale), options, extras)

    def expert_feed_forward(
        self,
        x: Array,
        gate_up: Any,
        down: Any,
        topk_ids: Array,
        topk_weights: Array,
        *,
        epilogue: str = "gated_silu",
        layout: str | None = None,
        expert_map: Array | None = None,
        gate_up_bias: Array | None = None,
        down_bias: Array | None = None,
        out: Array | None = None,
        batch_invariant: bool = False,
        pdl: bool | None = False,
        check: bool = False,
    ) -> Array:
        """Each token's weighted sum of down(silu(gate(x)) · up(x)) over its chosen experts.

        The host never reads the routing, so a captured graph stays right when it changes.

        Args:
            x: [tokens, k].
            gate_up: [experts, 2·inner, k], as for `grouped_linear`.
            down: [experts, n, inner].
            topk_ids, topk_weights: [tokens, top_k].
            epilogue: In place of the gated SiLU, `gated_gelu` or `clamped_swiglu`.
            layout: How `gate_up` holds gate and up, as `linear`'s `gate_up` says it.
            out: Where to write. It may be `x`.
            expert_map: int32. Each id's place in the weights, or -1 for an expert that lives
                elsewhere, which adds zero.
            check: Synchronise and name a bad id. Otherwise it counts as living elsewhere.
        """
        options = Options(epilogue, layout, batch_invariant=batch_invariant, pdl=pdl)
        parameters = parameters_of(gate_up, gate_up_bias), parameters_of(down, down_bias)
        experts = Experts.of(Layer, self._dispatcher, *parameters, options, expert_map)
        return experts(x, topk_ids, topk_weights, out=out, check=check)

    def warmup(
        self,
        problems: Iterable[Problem] | None = None,
        *,
        tune: bool = False,
        timeout_s: float | None = None,
    ) -> None:
        """Fetch the table, then compile and load each problem's best kernel on the current GPU.

        Args:
            problems: By default, all that this client has met so far.
            tune: First tune those without a fresh result, and wait up to `timeout_s` for that.
        """
        chooser = self._chooser
        if problems is None:
            met = [(each.problem, each.ordinal) for each in chooser.selections()]
            places = [(problem, ordinal) for problem, ordinal in met if chooser.can_run(problem)]
        else:
            wanted = [problem for problem in checked_problems(problems) if not problem.empty]
            places = [(problem, devices.current_ordinal()) for problem in wanted]
        if tune and places:
            job = self.tune(dict.fromkeys(problem for problem, _ in places))
            job.wait(timeout_s, require_workers=True)
        self.sync()
        chooser.warm([chooser.select(*place) for place in places])
        for place in places:
            self._dispatcher.load_beside(*place)

    def launched(self, problem: Problem) -> Answer:
        """What a call would launch now on the current GPU.

        It differs from `lookup` while that kernel compiles, or if this process cannot use it.
        """
        return self._chooser.select(problem, devices.current_ordinal()).answer()

    def recapture_would_pay(self) -> bool:
        """Whether a better kernel is ready for any problem that was captured in a CUDA graph."""
        return self._chooser.recapture_would_pay()
