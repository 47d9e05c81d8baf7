"""Check that the energy meter counts this job's GPU. Of two meters side by side, only one is told about it."""

import time
from collections.abc import Iterator
from importlib.util import find_spec

import torch

from llm_foundry.shared.training.energy import EnergyMeter, get_gpu_uuid
from llm_foundry.shared.training.tracking_config import TrackingConfig
from llm_foundry.shared.training.world import World
from llm_foundry.tools.benchmarks.gpu.results import CheckResult

CHECK_NAME = "a busy card's energy is counted"
_SECONDS, _MIN_WATTS, _MAX_WATTS = 10, 40, 1500  # any one card lies between
_JOULES_PER_KWH = 3.6e6


def get_skip_reason() -> str | None:
    if not torch.cuda.is_available():
        return "needs a GPU"
    return None if find_spec("codecarbon") else "codecarbon is not installed; it comes with the extra tracking"


def check_energy(world: World) -> Iterator[CheckResult]:
    matrix, tracking = torch.randn(4096, 4096, device=world.device), TrackingConfig(carbon_country="DEU")
    without = EnergyMeter(tracking, [])
    with_card = EnergyMeter(tracking, list(filter(None, [get_gpu_uuid(world.device)])))
    started = time.monotonic()
    while time.monotonic() - started < _SECONDS:
        (matrix @ matrix).sum().item()
    for meter in (without, with_card):
        meter.stop()
    watts = (with_card.reading[0] - without.reading[0]) * _JOULES_PER_KWH / (time.monotonic() - started)
    is_plausible, note = _MIN_WATTS <= watts <= _MAX_WATTS, f"limits: {_MIN_WATTS} to {_MAX_WATTS:,}."
    yield CheckResult("energy", CHECK_NAME, "passed" if is_plausible else "failed", {"watts": watts}, note)
