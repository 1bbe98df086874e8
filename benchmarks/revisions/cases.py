"""What is timed. Nothing here imports gemmtune, since each process has another one."""

from typing import NamedTuple

LLAMA_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
QWEN_EXPERT = (1536, 2048)
"""Its gate and up, as n×k."""
EXPERTS, TOP_K = 128, 8


class Case(NamedTuple):
    workload: str
    dtype: str
    m: int
    shapes: tuple[tuple[int, int], ...]

    def __str__(self) -> str:
        shapes = ", ".join(f"{n}×{k}" for n, k in self.shapes)
        return f"{self.workload} of {shapes} in {self.dtype} at m = {self.m}"


class Section(NamedTuple):
    workload: str
    dtype: str
    tokens: tuple[int, ...]

    def cases(self, m: int) -> list[Case]:
        shapes = {
            "block": [LLAMA_8B],
            "layer": [(shape,) for shape in LLAMA_8B],
            "gated layer": [(LLAMA_8B[2],)],
            "experts": [(QWEN_EXPERT,)],
        }
        return [Case(self.workload, self.dtype, m, each) for each in shapes[self.workload]]


_DENSE_TOKENS = (1, 16, 64, 256, 1024, 4096)
_EXPERT_TOKENS = (1, 16, 64, 256, 4096)

SECTIONS = {
    "w4a16-block": Section("block", "w4a16", (1, 16, 64)),
    "w4a16": Section("layer", "w4a16", (1, 16, 64, 100, 160, 256, 1024, 4096)),
    "fp8": Section("layer", "fp8", _DENSE_TOKENS),
    "bf16": Section("layer", "bf16", _DENSE_TOKENS),
    "gated": Section("gated layer", "bf16", _DENSE_TOKENS),
    "w4a16-experts": Section("experts", "w4a16", _EXPERT_TOKENS),
    "fp8-experts": Section("experts", "fp8", _EXPERT_TOKENS),
    "bf16-experts": Section("experts", "bf16", _EXPERT_TOKENS),
}
