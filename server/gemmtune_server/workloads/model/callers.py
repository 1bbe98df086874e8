"""Which of a model's projections each integration takes, and how it launches them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from gemmtune.protocol.sglang_models import SGLANG_MODELS
from gemmtune_kernels.backends import TUNED_FAMILY_NAMES
from gemmtune_kernels.checkpoints.fp4_schemes import GptOssExperts, Mxfp4
from gemmtune_kernels.checkpoints.grouping import WHOLE_ROW
from gemmtune_kernels.checkpoints.integer_schemes import Gptq, Integers
from gemmtune_kernels.checkpoints.schemes import Lacking
from gemmtune_kernels.formats.mxfp4 import MXFP4
from gemmtune_kernels.planning.context import Context, Limits
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.device import CATALOGUE, DeviceClass
from gemmtune_kernels.values.dtypes import Element
from gemmtune_kernels.values.errors import InfeasibleSpec, InvalidProblem
from gemmtune_kernels.values.layout import FP8_BLOCK, GATED_ACTIVATIONS, Activation, GateUp, Scaling
from gemmtune_server.workloads.model.projection import Projection, Role
from gemmtune_server.workloads.model.quantisation import Storage, has_blocks, in_activation_order
from gemmtune_server.workloads.model.sharding import Shard, with_padded_vocabulary
from gemmtune_server.workloads.workload import Integration, Options, WorkloadError

MAX_GRAPH_BATCH = 512
"""The largest batch for which inference servers usually capture a CUDA graph."""
PREFILL_CHUNK = 8192
"""The most tokens in a step of vLLM's or SGLang's server, by default, on Hopper cards."""

_GPT_OSS_METHOD = "mxfp4"
_METHODS_OF_ENGINES = ("", "awq", "gptq", "fp8", "compressed-tensors", "modelopt", _GPT_OSS_METHOD)
_METHODS_OF_STACKED_EXPERTS = ("", "fp8", _GPT_OSS_METHOD, "compressed-tensors")
_FORMATS_OF_ENGINES = ("w4a16", "w8a16", "w4a8", "fp8", "int8", "nvfp4", "mxfp4")
_GATES_OF_ENGINES = (Activation.GATED_SILU, Activation.GATED_GELU)
"""Servers apply any other activation themselves, unless it is that of gpt-oss's experts."""


class Left(Exception):
    """The integration does not give this layer to gemmtune. The message says why."""


@dataclass(frozen=True)
class Caller:
    """A program that uses the library, and fuses what the options say."""

    options: Options

    name: ClassVar[str] = "the program"
    most_tokens: ClassVar[int] = MAX_GRAPH_BATCH
    most_sequences: ClassVar[int] = MAX_GRAPH_BATCH
    """The head sees one token of each, however long the prompts are."""
    in_place_of_fp32: ClassVar[str] = "fp32"

    def arranged(self, projection: Projection) -> Sequence[Projection]:
        """Experts fuse whatever the options say."""
        if projection.experts:
            return [projection]
        if not self.options.fuse_projections:
            return projection.apart()
        if not self.options.fuse_activations:
            return [replace(projection, activation=Activation.NONE)]
        return [projection]

    def check_model(self, model_type: object) -> None:
        """Raises `WorkloadError` if the integration takes no layer of such a model."""

    def check(self, projection: Projection, storage: Storage, method: str) -> None:
        """Raises `Left`. `method` is the checkpoint's `quant_method`."""

    def launched(self, problem: Problem, projection: Projection, shard: Shard) -> Problem:
        """From what the library launches for the shard. It may raise `Left` too."""
        return problem

    def held(self, projection: Projection, shard: Shard, storage: Storage) -> Shard:
        return shard.out_to_blocks() if has_blocks(storage) else shard

    def forms(self, projection: Projection, problem: Problem) -> dict[str, Problem]:
        """What to tune for one launch, by name. The default serves vLLM's merged weights too."""
        forms = {projection.name: problem}
        fused_as_in_vllm = self.options.fuse_projections and self.options.fuse_activations
        # Engines take gpt-oss's gate only in a packed format, whose key is the same for them.
        may_differ = _engines_read(problem) and problem.activation is not Activation.CLAMPED_SWIGLU
        if fused_as_in_vllm and not self.options.integration and may_differ:
            merged = _as_merged_by_engines(problem, projection)
            forms |= {f"{projection.name} in vLLM": merged} if merged != problem else {}
        return forms


class SwapLinear(Caller):
    name = "swap_linear"
    most_tokens = PREFILL_CHUNK

    def arranged(self, projection: Projection) -> Sequence[Projection]:
        return [projection] if projection.experts else projection.apart()

    def check(self, projection: Projection, storage: Storage, method: str) -> None:
        if not projection.experts and not projection.is_linear:
            raise Left("Transformers does not call a plain nn.Linear for it")
        if projection.experts and projection.own_forward:
            raise Left("the model runs them in a way of its own")
        if projection.experts and storage and method not in _METHODS_OF_STACKED_EXPERTS:
            raise Left(f"Transformers does not keep them stacked in {method}")

    def launched(self, problem: Problem, projection: Projection, shard: Shard) -> Problem:
        if projection.gathers_tokens and not problem.gated:
            raise Left("gemmtune has no kernel for their activation")
        in_place = problem.gated and not problem.format.quantised
        return replace(problem, gate_up=GateUp.CONCATENATED) if in_place else problem


class Engine(Caller):
    """What `gemmtune._engines` does with the weights that an inference server has loaded."""

    most_tokens = PREFILL_CHUNK

    def arranged(self, projection: Projection) -> Sequence[Projection]:
        if projection.role is Role.HEAD:
            return [with_padded_vocabulary(projection, 1)]
        if projection.activation not in _GATES_OF_ENGINES and not projection.experts:
            return [replace(projection, activation=Activation.NONE)]
        return [projection]

    def check(self, projection: Projection, storage: Storage, method: str) -> None:
        if projection.tied:
            raise Left("its weight is tied to the embedding")
        if isinstance(storage, Lacking):
            return  # It is refused by name.
        if projection.name.endswith("kv_b_proj"):
            raise Left("attention absorbs its weight")
        if projection.batch > 1:
            raise Left("it is no linear layer")
        is_gpt_oss = isinstance(storage, GptOssExperts)
        gates = (Activation.CLAMPED_SWIGLU,) if is_gpt_oss else _GATES_OF_ENGINES
        if projection.gathers_tokens and projection.activation not in gates:
            raise Left("the plug-in does not take their activation in this format")
        if projection.experts and projection.bias and not is_gpt_oss:
            raise Left("they have biases")
        if storage and not _engines_load(storage, method):
            raise Left(f"gemmtune does not read its weights for {method}")
        if isinstance(storage, Gptq) and not storage.symmetric:
            raise Left("it is asymmetric GPTQ")

    def launched(self, problem: Problem, projection: Projection, shard: Shard) -> Problem:
        if not _engines_read(problem):
            raise Left(f"gemmtune does not read its weights for {problem.dtype}")
        if shard.columns.start and not projection.experts:  # The first rank alone adds the bias.
            problem = replace(problem, bias=False)
        problem = _as_merged_by_engines(problem, projection)
        device = self.options.device or CATALOGUE["h100"]
        lacks_gate = projection.activation in GATED_ACTIVATIONS and not problem.gated
        if lacks_gate or not has_kernel(device, problem, TUNED_FAMILY_NAMES):
            raise Left("gemmtune has no tuned kernel for it")
        return problem

    def held(self, projection: Projection, shard: Shard, storage: Storage) -> Shard:
        if has_blocks(storage) and shard.out_to_blocks() != shard:
            raise InvalidProblem(
                f"{self.name} cannot cut through blocks of {FP8_BLOCK}: lower --tp"
            )
        if in_activation_order(storage) and shard.columns.size < shard.columns.whole:
            raise Left("its groups are in activation order, and so span the ranks")
        if isinstance(storage, GptOssExperts):
            return shard.padded_to(MXFP4.group_size)
        size = storage.group_size if isinstance(storage, Integers) else WHOLE_ROW
        if shard.columns.size < shard.columns.whole and shard.columns.size % size:
            raise InvalidProblem(f"{self.name} cannot cut through groups of {size}: lower --tp")
        return shard


class Vllm(Engine):
    name = "vLLM"
    most_sequences = 1024
    in_place_of_fp32 = "bf16"


class Sglang(Engine):
    name = "SGLang"
    in_place_of_fp32 = "fp16"

    def check_model(self, model_type: object) -> None:
        if model_type not in SGLANG_MODELS.values():
            known = ", ".join(sorted(SGLANG_MODELS.values()))
            raise WorkloadError(f"SGLang keeps every layer of {model_type!r}, but not of {known}")

    def check(self, projection: Projection, storage: Storage, method: str) -> None:
        if projection.experts and isinstance(storage, Mxfp4) and method != _GPT_OSS_METHOD:
            raise Left("it does not load their weights")
        super().check(projection, storage, method)

    def launched(self, problem: Problem, projection: Projection, shard: Shard) -> Problem:
        if projection.name.endswith(("shared_expert_gate", "mlp.router")):
            raise Left("a kernel of its own reads its weight")
        if projection.role is Role.HEAD and problem.format.quantised:
            raise Left("it reads a quantised head's weight outside its method")
        if projection.gathers_tokens and projection.activation is Activation.GATED_GELU:
            raise Left("the plug-in does not take their activation")
        if problem.dtype == "w4a8" and not projection.experts:
            raise Left("it loads w4a8 only for experts")
        if projection.experts and problem.dtype == "fp8" and problem.a_dtype is not Element.E4M3:
            raise Left("it loads FP8 experts only with FP8 tokens")
        return super().launched(problem, projection, shard)

    def held(self, projection: Projection, shard: Shard, storage: Storage) -> Shard:
        is_divided = shard.columns.size < shard.columns.whole
        if projection.experts and is_divided and isinstance(storage, Gptq):
            raise Left("it keeps the scales of GPTQ experts whole on every rank")
        return super().held(projection, shard, storage)


def caller_for(options: Options) -> Caller:
    if options.integration is None:
        return Caller(options)
    kinds = {Integration.VLLM: Vllm, Integration.SGLANG: Sglang, Integration.TORCH: SwapLinear}
    caller = kinds[options.integration](options)
    if isinstance(caller, Engine):
        if not (options.fuse_projections and options.fuse_activations):
            raise WorkloadError(f"{caller.name} decides what is fused: drop the options for that")
        if options.expert_parallel not in (1, options.tensor_parallel):
            raise WorkloadError(f"in {caller.name}, --ep must be 1 or the same as --tp")
        if options.device and not options.device.has_wgmma:
            raise WorkloadError(f"on sm_{options.device.arch}, {caller.name} keeps every layer")
    return caller


def _engines_load(storage: Storage, method: str) -> bool:
    if isinstance(storage, Mxfp4):
        return method in ("compressed-tensors", _GPT_OSS_METHOD)
    # Servers quantise the tokens for ModelOpt's blocks, though the checkpoint does not ask for it.
    return method in _METHODS_OF_ENGINES and not (method == "modelopt" and has_blocks(storage))


def _engines_read(problem: Problem) -> bool:
    return not problem.format.quantised or problem.dtype in _FORMATS_OF_ENGINES


def _as_merged_by_engines(problem: Problem, projection: Projection) -> Problem:
    """A merged weight is launched as the server has loaded it, unless its format is packed."""
    if len(projection.parts) > 1 and problem.scaling is Scaling.TENSOR:
        problem = replace(problem, scaling=Scaling.CHANNEL)  # Each module keeps its own scale.
    if problem.gated and not problem.format.packed:
        problem = replace(problem, gate_up=GateUp.CONCATENATED)
    return problem


def has_kernel(device: DeviceClass, problem: Problem, families: tuple[str, ...] = ()) -> bool:
    try:
        Context(device, problem).estimate(Limits(families=families))
    except InfeasibleSpec:
        return False
    return True
