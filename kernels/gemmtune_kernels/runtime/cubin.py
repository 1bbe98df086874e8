"""A compiled kernel, and what the assembler said about it."""

import re
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Cubin:
    image: bytes = field(repr=False)
    log: str

    @property
    def registers(self) -> int:
        return max(map(int, re.findall(r"Used (\d+) registers", self.log)), default=0)

    @property
    def spill_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.log)))

    @property
    def warnings(self) -> list[str]:
        """The C75xx notes: a serialised wgmma, an ignored setmaxnreg, and the like."""
        return [line.strip() for line in self.log.splitlines() if re.search(r"C75\d\d", line)]

    @property
    def flaws(self) -> list[str]:
        """All that leaves a kernel correct, but slower than it was written to be."""
        spills = [f"{self.spill_bytes} bytes of registers spill"] if self.spill_bytes else []
        return spills + self.warnings
