"""What is timed. Nothing here imports gemmtune, since each process has another one."""

from typing import NamedTuple


class Model(NamedTuple):
    """Its matrices, as n×k."""

    layers: tuple[tuple[int, int], ...]
    gate_up: tuple[int, int]
    experts: int = 1
    top_k: int = 1


LLAMA_8B = Model(((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)), (28672, 4096))
LLAMA_70B_TP8 = Model(((1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)), (7168, 8192))
QWEN_30B = Model((), (1536, 2048), experts=128, top_k=8)
MIXTRAL = Model((), (28672, 4096), experts=8, top_k=2)


class Case(NamedTuple):
    workload: str
    dtype: str
    m: int
    shapes: tuple[tuple[int, int], ...]
    experts: int
    top_k: int

    def __str__(self) -> str:
        shapes = ", ".join(f"{n}×{k}" for n, k in self.shapes)
        return f"{self.workload} of {shapes} in {self.dtype} at m = {self.m}"


class Section(NamedTuple):
    workload: str
    model: Model
    dtype: str
    tokens: tuple[int, ...]

    def cases(self, m: int) -> list[Case]:
        layers, gate_up, experts, top_k = self.model
        shapes = {
            "block": [layers],
            "layer": [(shape,) for shape in layers],
            "gated layer": [(gate_up,)],
            "experts": [(gate_up,)],
        }[self.workload]
        return [Case(self.workload, self.dtype, m, each, experts, top_k) for each in shapes]


_DENSE_TOKENS = (1, 16, 64, 256, 1024, 4096)
_EXPERT_TOKENS = (1, 16, 64, 256, 4096)

SECTIONS = {
    "w4a16-block": Section("block", LLAMA_8B, "w4a16", (1, 16, 64)),
    "w4a16": Section("layer", LLAMA_8B, "w4a16", (1, 16, 64, 100, 160, 256, 1024, 4096)),
    "fp8": Section("layer", LLAMA_8B, "fp8", _DENSE_TOKENS),
    "bf16": Section("layer", LLAMA_8B, "bf16", _DENSE_TOKENS),
    "bf16-70b": Section("layer", LLAMA_70B_TP8, "bf16", _DENSE_TOKENS),
    "gated": Section("gated layer", LLAMA_8B, "bf16", _DENSE_TOKENS),
    "w4a16-experts": Section("experts", QWEN_30B, "w4a16", _EXPERT_TOKENS),
    "fp8-experts": Section("experts", QWEN_30B, "fp8", _EXPERT_TOKENS),
    "bf16-experts": Section("experts", QWEN_30B, "bf16", _EXPERT_TOKENS),
    "bf16-8-experts": Section("experts", MIXTRAL, "bf16", _EXPERT_TOKENS),
}
