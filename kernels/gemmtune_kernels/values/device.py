"""Device classes: GPUs that are alike in every nominal property that changes speed."""

import re
from dataclasses import dataclass, replace

from gemmtune_kernels.values.architecture import Architecture, Feature, architecture
from gemmtune_kernels.values.errors import UnknownDevice

WARP_THREADS = 32
DRIVER_BYTES_PER_BLOCK = 1024
"""The shared memory that the driver keeps for itself."""

REPLAY_PREFIX = "replay-"
_CLASS_NAME = re.compile(r"(replay-)?sm(\d{2,3})-([1-9]\d{0,3})sm-(\d{1,4})mb-([1-9]\d{0,4})gbps")
_ARCH_NAME = re.compile(r"sm_?(\d{2,3})a?")


@dataclass(frozen=True, slots=True)
class DeviceClass:
    """Its `name`, such as `sm90-132sm-50mb-3350gbps`, holds all of it."""

    arch: int
    """Compute capability times ten."""
    sm_count: int
    l2_mib: int
    bandwidth_gbps: int
    """From the memory clock and bus width, rounded by `nominal_bandwidth_gbps`."""
    replay: bool = False

    def __post_init__(self) -> None:
        architecture(self.arch)  # It refuses one that is too old.

    @property
    def architecture(self) -> Architecture:
        return architecture(self.arch)

    @property
    def name(self) -> str:
        name = f"sm{self.arch}-{self.sm_count}sm-{self.l2_mib}mb-{self.bandwidth_gbps}gbps"
        return REPLAY_PREFIX + name if self.replay else name

    @property
    def shared_bytes_per_sm(self) -> int:
        return self.architecture.shared_kib_per_sm * 1024

    @property
    def shared_bytes_per_block(self) -> int:
        return self.shared_bytes_per_sm - DRIVER_BYTES_PER_BLOCK

    @property
    def dense_tflops(self) -> float:
        """Nominal 16-bit tensor-core rate."""
        return self.sm_count * self.architecture.dense_flops_per_sm_cycle * self.clock_mhz / 1e6

    @property
    def clock_mhz(self) -> int:
        return self.architecture.nominal_clock_mhz

    @property
    def has_fp8(self) -> bool:
        return Feature.FP8 in self.architecture.features

    @property
    def has_fp4(self) -> bool:
        return Feature.FP4 in self.architecture.features

    @property
    def has_wgmma(self) -> bool:
        return Feature.WGMMA in self.architecture.features

    @property
    def has_tma(self) -> bool:
        return Feature.TMA in self.architecture.features

    @property
    def has_clusters(self) -> bool:
        return Feature.CLUSTERS in self.architecture.features

    @property
    def has_pdl(self) -> bool:
        return Feature.PDL in self.architecture.features

    def __str__(self) -> str:
        return self.name


CATALOGUE = {
    "a100": DeviceClass(80, 108, 40, 2040),
    "a100-pcie": DeviceClass(80, 108, 40, 1940),
    "a100-40gb": DeviceClass(80, 108, 40, 1560),
    "a10": DeviceClass(86, 72, 6, 600),
    "rtx-a6000": DeviceClass(86, 84, 6, 770),
    "l4": DeviceClass(89, 58, 48, 300),
    "l40s": DeviceClass(89, 142, 96, 860),
    "rtx-4090": DeviceClass(89, 128, 72, 1010),
    "rtx-6000-ada": DeviceClass(89, 142, 96, 960),
    "h100": DeviceClass(90, 132, 50, 3350),
    "h100-pcie": DeviceClass(90, 114, 50, 2040),
    "h100-nvl": DeviceClass(90, 132, 60, 3940),
    "h20": DeviceClass(90, 78, 60, 4020),
    "h200": DeviceClass(90, 132, 60, 4810),
    "gh200": DeviceClass(90, 132, 60, 4020),
    "b200": DeviceClass(100, 148, 126, 7670),
    "gb200": DeviceClass(100, 152, 129, 7930),
    "b300": DeviceClass(103, 148, 126, 7670),
    "gb300": DeviceClass(103, 152, 129, 7930),
    "rtx-5090": DeviceClass(120, 170, 96, 1790),
    "rtx-pro-6000": DeviceClass(120, 188, 128, 1790),
    "rtx-pro-6000-server": DeviceClass(120, 188, 128, 1600),
}
"""One card for each class, with the figures that its driver reports: a datasheet rounds them.

`h100` and `a100` are the 80 GB SXM cards, and `gh200` has 96 GB of HBM3. Workers register
any card that is missing.
"""

_OTHER_NAMES = {
    "a100": ("A100-SXM4-80GB",),
    "a100-pcie": ("A100 80GB PCIe",),
    "a100-40gb": ("A100-SXM4-40GB", "A100-PCIE-40GB"),
    "l40s": ("L40",),
    "rtx-6000-ada": ("RTX 6000 Ada Generation",),
    "h100": ("H100 80GB HBM3", "H800"),
    "h200": ("H200 NVL",),
    "gh200": ("GH200 120GB", "GH200 480GB"),
    "b300": ("B300 SXM6 AC",),
    "rtx-pro-6000": (
        "RTX PRO 6000 Blackwell Workstation Edition",
        "RTX PRO 6000 Blackwell Max-Q Workstation Edition",
    ),
    "rtx-pro-6000-server": ("RTX PRO 6000 Blackwell Server Edition",),
}
"""What `nvidia-smi` prints after the brand for the cards of a class, where that is not its key."""


def _bare_name(text: str) -> str:
    """`rtx4090` for `NVIDIA GeForce RTX 4090` and for `rtx-4090`."""
    return re.sub(r"nvidia|geforce|[\s_-]", "", text.lower())


_CARDS = {
    _bare_name(name): card
    for key, card in CATALOGUE.items()
    for name in (key, *_OTHER_NAMES.get(key, ()))
}


def nominal_bandwidth_gbps(memory_clock_khz: int, bus_width_bits: int) -> int:
    """Double data rate, rounded to 10 GB/s."""
    return round(2 * memory_clock_khz * bus_width_bits / 8 / 1e7) * 10


def parse_arch(text: str) -> int | None:
    """90 for `sm90`, `sm_90` or `sm_90a`; None for text that is no bare architecture."""
    match = _ARCH_NAME.fullmatch(text.strip().lower())
    return int(match[1]) if match else None


def is_replay(name: str) -> bool:
    """Whether a class, or a worker's GPU, only plays back recorded timings."""
    return name.startswith(REPLAY_PREFIX)


def is_catalogued(name: str) -> bool:
    """Whether a class is that of a card in the catalogue, or a replay of one."""
    return any(card.name == name.removeprefix(REPLAY_PREFIX) for card in CATALOGUE.values())


def first_card(arch: int) -> DeviceClass:
    """The catalogued card that stands for an architecture."""
    architecture(arch)  # It refuses one that is too old.
    for card in CATALOGUE.values():
        if card.arch == arch:
            return card
    raise UnknownDevice(
        f"no card of sm_{arch} is catalogued: name the card's class, which `gemmtune workers` "
        f"shows and which looks like {CATALOGUE['h100']}"
    )


def parse_device(text: str) -> DeviceClass:
    """Read a class name, an architecture, or a card's catalogue key or `nvidia-smi` name."""
    name = text.strip().lower()
    if match := _CLASS_NAME.fullmatch(name):
        arch, sm_count, l2_mib, bandwidth_gbps = map(int, match.groups()[1:])
        return DeviceClass(arch, sm_count, l2_mib, bandwidth_gbps, replay=bool(match[1]))
    if card := _CARDS.get(_bare_name(name.removeprefix(REPLAY_PREFIX))):
        return replace(card, replay=is_replay(name))
    if (bare_arch := parse_arch(name)) is not None:
        return first_card(bare_arch)
    raise UnknownDevice(
        f"unknown device {text[:60]!r}: use one of {', '.join(CATALOGUE)}, "
        f"an architecture such as sm_90, or a class such as {CATALOGUE['h100']}"
    )
