"""Does the meter count this job's card? Two meters run side by side, of which only one is told about it."""

import time
from collections.abc import Iterator
from importlib.util import find_spec

import torch

from llm_foundry.shared.training.energy import Meter, gpu_uuid
from llm_foundry.shared.training.tracking_config import Tracking
from llm_foundry.shared.training.world import World
from llm_foundry.tools.benchmarks.gpu.findings import Finding

COUNTED = "a busy card's energy is counted"
_SECONDS, _LEAST_WATTS, _MOST_WATTS = 10, 40, 1500  # any one card lies between
_JOULES_PER_KWH = 3.6e6


def why_skipped() -> str | None:
    if not torch.cuda.is_available():
        return "needs a GPU"
    return None if find_spec("codecarbon") else "codecarbon is not installed; it comes with the extra tracking"


def check_energy(world: World) -> Iterator[Finding]:
    matrix, tracking = torch.randn(4096, 4096, device=world.device), Tracking(carbon_country="DEU")
    without, with_card = Meter(tracking, []), Meter(tracking, list(filter(None, [gpu_uuid(world.device)])))
    started = time.monotonic()
    while time.monotonic() - started < _SECONDS:
        (matrix @ matrix).sum().item()
    for meter in (without, with_card):
        meter.stop()
    watts = (with_card.reading[0] - without.reading[0]) * _JOULES_PER_KWH / (time.monotonic() - started)
    is_plausible, note = _LEAST_WATTS <= watts <= _MOST_WATTS, f"limits: {_LEAST_WATTS} to {_MOST_WATTS:,}."
    yield Finding("energy", COUNTED, "passed" if is_plausible else "failed", {"watts": watts}, note)
