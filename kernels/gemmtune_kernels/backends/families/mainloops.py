"""How the families read each layout of weights. All that differs between layouts is here.

On the device, their macros select a mainloop's `cuda/hopper/mainloop_*.cuh`, or its weights in
`cuda/portable`.
"""

from collections.abc import Iterator
from itertools import product
from math import gcd
from typing import NamedTuple

from gemmtune_kernels.formats.blobs import BLOB_DEPTH, BLOB_ROWS
from gemmtune_kernels.formats.packed import PackedFormat
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.values.dtypes import HALF_ELEMENTS, Element
from gemmtune_kernels.values.layout import FP8_BLOCK, GateUp, Scaling
from gemmtune_kernels.values.rounding import ceil_div


class Width(NamedTuple):
    """All that a Hopper kernel's spec says of its mainloop. The problem decides the rest."""

    weight_bits: int
    unpacks_bytes: int = 0

    @property
    def least_tile_k(self) -> int:
        return 64 if self.weight_bits == 16 else 128

    @property
    def is_unpacked(self) -> bool:
        """Whether the weights pass through registers, to be made as wide as the tokens."""
        return self.weight_bits < 8 or bool(self.unpacks_bytes)

    def __str__(self) -> str:
        tokens = f" with {16 if self.unpacks_bytes else 8}-bit activations"
        return f"{self.weight_bits}-bit weights" + (tokens if self.weight_bits == 8 else "")


HALVES, BYTES, WIDENED_BYTES, NIBBLES = Width(16), Width(8), Width(8, 1), Width(4)


class HopperTile(NamedTuple):
    """What a mainloop needs to know of a Hopper kernel."""

    m: int
    n: int
    k: int
    transposed: bool
    strips: int
    """Of 64 rows of wgmma's first operand, in each warpgroup."""
    strip_sums: int
    """In each thread."""
    scales_sums: int
    double_buffered: int


class SpareRegisters(NamedTuple):
    """What a multiplying thread needs beyond its mainloop's, if it is not to spill."""

    small: int
    persistent: int
    busy_epilogue: int
    """In a persistent kernel whose epilogue loads values, or stores straight from registers."""
    transposed_busy_epilogue: int


class Mainloop:
    """The defaults describe a plain matrix without scales."""

    layouts: dict[str, tuple[Element, ...]]
    """Those that it reads, each with the weights' elements."""
    tokens: tuple[Element, ...] = HALF_ELEMENTS
    width: Width
    cost_model: str
    """Names the cost model's weights for it."""
    fitted_layouts: tuple[str, ...] = ()
    """Those whose races the weights were fitted to. Any other only borrows them."""
    spare_registers: SpareRegisters

    reads_rows = True
    """Whether the weights lie in rows, and so come through a tensor map or row by row."""
    portable_tile_multiples = (1, 1)
    """Along n and k."""
    most_narrowed_tiles = 0
    """A group with more tiles of tokens multiplies them all at full width. Zero is no limit."""

    def defines(self, problem: Problem) -> dict[str, int]:
        return {
            "WEIGHT_BITS": self.width.weight_bits,
            "PACKING": 0,
            "GROUP_SIZE": BLOB_DEPTH,
            "SCALING": _SCALINGS.index(problem.scaling),
            "BLOCK_SCALED": problem.scaling is Scaling.BLOCK,
        }

    def weight_bytes(self, problem: Problem, rows: int, depth: int) -> int:
        return rows * depth * self.width.weight_bits // 8

    def portable_scale_bytes(self, problem: Problem, rows: int, depth: int) -> int:
        """Of one stage: an fp32 scale for each block of k and every eight rows."""
        return 4 * (depth // FP8_BLOCK) * (rows // 8) if problem.scaling is Scaling.BLOCK else 0

    def hopper_scale_bytes(self, problem: Problem, tile: HopperTile) -> int:
        """Of one stage. Each block of k has room for each token's scale, and 32 of the weights'."""
        return 4 * (tile.k // FP8_BLOCK) * (tile.m + 32) if problem.scaling is Scaling.BLOCK else 0

    def hopper_registers(self, problem: Problem, tile: HopperTile) -> int:
        """What a multiplying thread holds besides addresses and counters, as seen in practice."""
        return tile.strips * tile.strip_sums

    def narrows(self, problem: Problem, tile: HopperTile) -> bool:
        """Whether a tile that lacks tokens is to be multiplied by a narrower wgmma.

        Without groups, a tile of under 48 tokens is seldom chosen for many fewer.
        """
        return tile.m >= 48 or problem.groups > 0

    def hopper_objections(self, problem: Problem, tile: HopperTile) -> Iterator[str]:
        if problem.scaling is Scaling.BLOCK and problem.gate_up is GateUp.CONCATENATED:
            up_rows_per_scale = gcd(tile.n, FP8_BLOCK) // 2
            if problem.out_n % up_rows_per_scale:
                yield f"its block scales need n / 2 to be a multiple of {up_rows_per_scale}"


class DenseMainloop(Mainloop):
    layouts, width, cost_model = {"plain": HALF_ELEMENTS}, HALVES, "plain"
    fitted_layouts = ("plain",)
    spare_registers = SpareRegisters(36, 30, 76, 76)
    # Blocks share so many bytes through L2 only while they keep in step. A narrow tile runs ahead.
    most_narrowed_tiles = 4

    def narrows(self, problem: Problem, tile: HopperTile) -> bool:
        return tile.m >= 96  # A smaller tile only waits for memory.


class Fp8Mainloop(Mainloop):
    layouts, tokens = {"scaled": (Element.E4M3,)}, (Element.E4M3,)
    width, cost_model = BYTES, "scaled"
    fitted_layouts: tuple[str, ...] = ("scaled",)
    spare_registers = SpareRegisters(36, 24, 60, 24)

    def narrows(self, problem: Problem, tile: HopperTile) -> bool:
        return False

    def hopper_registers(self, problem: Problem, tile: HopperTile) -> int:
        buffers, scales = 1 + tile.double_buffered, _row_scale_registers(tile)
        if problem.scaling is Scaling.BLOCK:
            scales = buffers * tile.strip_sums // 2 if tile.transposed else 0
        return (tile.strips + buffers) * tile.strip_sums + scales


class Int8Mainloop(Fp8Mainloop):
    """The tensor cores sum to the end. Turning their sums into floats takes as many registers."""

    layouts, tokens = {"scaled": (Element.I8,)}, (Element.I8,)
    fitted_layouts = ()

    def hopper_objections(self, problem: Problem, tile: HopperTile) -> Iterator[str]:
        if tile.double_buffered:
            yield "it needs no second set of sums"
        if problem.k >= _INT32_PRODUCTS:
            yield f"its 32-bit sums need k to be under {_INT32_PRODUCTS}"


class WideningMainloop(Mainloop):
    """Rows of bytes, which are widened in registers to the tokens' type."""

    layouts, width, cost_model = {"scaled": (Element.E4M3, Element.I8)}, WIDENED_BYTES, "scaled"
    spare_registers = SpareRegisters(36, 44, 44, 44)
    portable_tile_multiples = (64, FP8_BLOCK)

    def hopper_registers(self, problem: Problem, tile: HopperTile) -> int:
        sets = tile.strips + (problem.scaling is Scaling.BLOCK)
        return sets * tile.strip_sums + _FRAGMENT_REGISTERS + 8

    def hopper_objections(self, problem: Problem, tile: HopperTile) -> Iterator[str]:
        yield from super().hopper_objections(problem, tile)
        if tile.scales_sums:
            yield "another kernel is the same, for weights that lie in rows"


class BlobMainloop(Mainloop):
    """Weights that are packed in blobs, and unpacked in registers to the tokens' type."""

    cost_model = "int4"
    spare_registers = SpareRegisters(20, 36, 36, 36)
    reads_rows = False
    portable_tile_multiples = (BLOB_ROWS, BLOB_DEPTH)

    def defines(self, problem: Problem) -> dict[str, int]:
        return super().defines(problem) | {
            "PACKING": _PACKINGS[problem.format.layout],
            "GROUP_SIZE": _group_size(problem),
            "SCALING": _SCALINGS.index(Scaling.CHANNEL if _has_row_scales(problem) else None),
        }

    def weight_bytes(self, problem: Problem, rows: int, depth: int) -> int:
        blobs = ceil_div(rows, BLOB_ROWS) * ceil_div(depth, BLOB_DEPTH)
        return blobs * _packed_format(problem).blob_bytes(problem.weight)

    def hopper_registers(self, problem: Problem, tile: HopperTile) -> int:
        groups = BLOB_DEPTH // _group_size(problem)
        parameters = groups // 2 + 2 if problem.format.element is Element.E2M1 else 2 * groups
        codes = 2 * self.width.weight_bits
        blobs = tile.strips * tile.k // BLOB_DEPTH * (codes + parameters)
        sums = (tile.strips + tile.scales_sums) * tile.strip_sums
        return sums + _FRAGMENT_REGISTERS + blobs + 2 * tile.strips * _has_row_scales(problem)

    def hopper_objections(self, problem: Problem, tile: HopperTile) -> Iterator[str]:
        if ceil_div(problem.k, BLOB_DEPTH) % (tile.k // BLOB_DEPTH):
            yield f"steps of {tile.k} would read past the packed weights"
        if tile.scales_sums and _group_size(problem) != BLOB_DEPTH:
            yield f"it scales its sums only once in {BLOB_DEPTH} k"


class NibbleMainloop(BlobMainloop):
    layouts = dict.fromkeys(("int4", "int4_for_fp8"), (Element.U4,))
    layouts |= dict.fromkeys(("nvfp4", "mxfp4"), (Element.E2M1,))
    width, fitted_layouts = NIBBLES, ("int4", "nvfp4", "mxfp4")


class ByteMainloop(BlobMainloop):
    layouts, width = {"int8": (Element.I8,)}, WIDENED_BYTES


class W4A8Mainloop(BlobMainloop):
    """It always scales each blob's sums, since FP8 tensor cores cannot sum further."""

    layouts, tokens, width = {"int4_for_fp8": (Element.U4,)}, (Element.E4M3,), NIBBLES

    def hopper_registers(self, problem: Problem, tile: HopperTile) -> int:
        sums = (tile.strips + 1) * tile.strip_sums
        return sums + _FRAGMENT_REGISTERS + 8 + _row_scale_registers(tile)

    def hopper_objections(self, problem: Problem, tile: HopperTile) -> Iterator[str]:
        yield from super().hopper_objections(problem, tile._replace(scales_sums=1))
        if tile.scales_sums:
            yield "another kernel is the same, for FP8 activations"


_SCALINGS = (None, *Scaling)
_PACKINGS = {"int4": 1, "int8": 1, "int4_for_fp8": 2, "nvfp4": 3, "mxfp4": 4}
"""Both as `cuda/problem.cuh` numbers them."""
_FRAGMENT_REGISTERS = 32
_INT32_PRODUCTS = 2**31 // 128**2

DENSE = DenseMainloop()
_BY_OPERANDS = {
    (layout, element, token): mainloop
    for mainloop in (
        *(DENSE, Fp8Mainloop(), Int8Mainloop(), WideningMainloop()),
        *(NibbleMainloop(), ByteMainloop(), W4A8Mainloop()),
    )
    for layout, elements in mainloop.layouts.items()
    for element, token in product(elements, mainloop.tokens)
}
LAYOUTS = tuple(dict.fromkeys(layout for layout, _, _ in _BY_OPERANDS))


def find_mainloop(problem: Problem) -> Mainloop | None:
    """None if no kernel of ours can multiply the problem's operands."""
    weights = problem.format
    return _BY_OPERANDS.get((weights.layout, weights.element, problem.a_dtype))


def mainloop_of(problem: Problem) -> Mainloop:
    """For a problem that a kernel has accepted."""
    mainloop = find_mainloop(problem)
    assert mainloop is not None, "`objections` refuses such a problem"
    return mainloop


def _row_scale_registers(tile: HopperTile) -> int:
    return 2 + 2 * tile.strips + ceil_div(tile.strip_sums, 16)


def _packed_format(problem: Problem) -> PackedFormat:
    weights = problem.format
    assert isinstance(weights, PackedFormat), "only they have the layouts of blobs"
    return weights


def _group_size(problem: Problem) -> int:
    return _packed_format(problem).stored_group_size(problem.weight)


def _has_row_scales(problem: Problem) -> bool:
    grid = problem.format.weight_scales(problem.weight)
    return bool(grid and not grid.in_data)
