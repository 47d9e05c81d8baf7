"""Energy and emissions of a run, measured by CodeCarbon: each node once, summed over all restarts.

It measures a node's CPUs and memory, and only the run's own GPUs. The total includes work that a kill lost, up to the
last logged step.
"""

import logging
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from llm_foundry.shared.stages.versions import read_versioned
from llm_foundry.shared.training.trackers import warn_unavailable
from llm_foundry.shared.training.tracking_config import TrackingConfig
from llm_foundry.shared.training.world import World
from llm_foundry.shared.utils.files import write_json

FORMAT_VERSION = 1
KEYS = ("energy_kwh", "emissions_kg")


def get_gpu_uuid(device: torch.device) -> str | None:
    """Name a GPU by its UUID: CUDA numbers only the job's GPUs, and the meter numbers the whole node's."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None


def _find_gpu_indices(gpus: list[str]) -> list[int]:
    """Map UUIDs to CodeCarbon's indices. It takes UUIDs too, but strips the G off "GPU-" and then finds none."""
    from codecarbon.core.gpu import AllGPUDevices

    known = {each["uuid"]: each["gpu_index"] for each in AllGPUDevices().get_gpu_static_info()} if gpus else {}
    if unknown := [gpu for gpu in gpus if gpu not in known]:
        raise LookupError(f"it does not find {unknown[0]}")
    return [known[gpu] for gpu in gpus]


class EnergyMeter:
    """CodeCarbon's offline tracker, which looks nothing up."""

    def __init__(self, tracking: TrackingConfig, gpus: list[str]) -> None:
        from codecarbon import OfflineEmissionsTracker
        from codecarbon.output import BaseOutput

        logging.getLogger("codecarbon").setLevel(logging.ERROR)  # it logs before it reads log_level
        meter = self
        self.reading = (0.0, 0.0)

        class Latest(BaseOutput):
            def out(self, total: Any, delta: Any) -> None:
                meter.reading = (total.energy_consumed, total.emissions)

            live_out = out

        self._tracker = OfflineEmissionsTracker(
            country_iso_code=tracking.carbon_country,
            region=tracking.carbon_region,
            gpu_ids=_find_gpu_indices(gpus),
            output_methods=[],
            output_handlers=[Latest()],
            api_call_interval=1,  # how often a handler is told
            allow_multiple_runs=True,
            log_level="error",
        )
        self._tracker.start()

    def stop(self) -> None:
        self._tracker.stop()


class EnergyTracker:
    """Sums a run's energy over nodes and restarts, work that a kill undid included. All ranks make the same calls."""

    def __init__(self, tracking: TrackingConfig, world: World, path: Path) -> None:
        self._world, self._path, self._on = world, path, bool(tracking.carbon_country)
        self._meter: EnergyMeter | None = None
        if not self._on:
            return
        stored = read_versioned(path, FORMAT_VERSION) if world.is_main and path.exists() else {}
        self._before = [stored.get(key, 0.0) for key in KEYS]
        places = world.all_gather((socket.gethostname(), get_gpu_uuid(world.device)))
        here = [rank for rank, (node, _) in enumerate(places) if node == places[world.rank][0]]
        if world.rank == here[0]:
            try:
                self._meter = EnergyMeter(tracking, [gpu for rank in here if (gpu := places[rank][1])])
            except Exception as error:
                warn_unavailable("CodeCarbon", error)

    def read_totals(self, final: bool = False) -> dict[str, float]:
        if not self._on:
            return {}
        if final and self._meter:
            with suppress(Exception):  # its last reading stands
                self._meter.stop()
        own = self._meter.reading if self._meter else (0.0, 0.0)
        totals = dict(zip(KEYS, self._world.sum(*map(sum, zip(self._before, own, strict=True))), strict=True))
        if self._world.is_main:
            write_json(self._path, {"format_version": FORMAT_VERSION, **totals})
        return totals
