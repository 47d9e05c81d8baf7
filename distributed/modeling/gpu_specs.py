"""Specifications of known GPUs, as their makers give them."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class GpuSpec:
    """A GPU model's peak speed, memory and interconnect."""

    name: str
    teraflops: int
    """The dense bfloat16 peak."""
    gibibytes: float
    """The memory that CUDA reports, rounded down."""
    link_gbits: int
    """To the other GPUs of a usual node, in one direction: NVLink, or PCIe."""

    @property
    def flops(self) -> float:
        return self.teraflops * 1e12


GPU_SPECS = (
    GpuSpec("H100 PCIe", 756, 79, 400),
    GpuSpec("H100 NVL", 835, 93, 400),
    GpuSpec("H200 NVL", 835, 139, 400),
    GpuSpec("H100", 989, 79, 3600),
    GpuSpec("H200", 989, 139, 3600),
    GpuSpec("GH200", 989, 95, 3600),
    GpuSpec("B200", 2250, 178, 7200),
    GpuSpec("A100 40GB", 312, 39, 2400),
    GpuSpec("A100", 312, 79, 2400),
    GpuSpec("A40", 150, 44, 200),
    GpuSpec("L40S", 362, 44, 200),
)


def find_gpu_spec(name: str) -> GpuSpec | None:
    """Return the first card whose words all occur in a device's name, or in a partition's such as A40short."""
    words = set(re.split(r"[\s_-]+|(?<=\d)(?=[a-z]{4})", name.lower()))
    return next((card for card in GPU_SPECS if set(card.name.lower().split()) <= words), None)
