"""The driver that pretraining and post-training share: it starts a run on all ranks, and ends it.

Rank 0 runs the stage, and so alone owns the output folder, the metrics and the trackers. Only the stage knows whether
there is anything to train, so the other ranks wait for its word.
"""

from abc import ABC, abstractmethod
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm_foundry.shared.scheduler.preemption import StopRequest
from llm_foundry.shared.stages.metrics import append_metrics, read_metrics, restore_metrics
from llm_foundry.shared.training.energy import EnergyTracker
from llm_foundry.shared.training.trackers import TrackedRun, TrackerGroup
from llm_foundry.shared.training.tracking_config import TrackingConfig
from llm_foundry.shared.training.world import World
from llm_foundry.shared.utils.errors import StoppedEarly
from llm_foundry.shared.utils.logs import log


@dataclass(frozen=True)
class MetricsLogger:
    """Writes each step's metrics and energy to `path` and to the trackers. All ranks call it, and rank 0 writes."""

    path: Path
    energy: EnergyTracker
    trackers: TrackerGroup | None

    def log(self, values: dict[str, Any]) -> None:
        values = values | self.energy.read_totals()
        if self.trackers:
            self.trackers.log(append_metrics(self.path, values))

    def log_milestone(self, folder: Path) -> None:
        if self.trackers:
            self.trackers.log_milestone(folder)


class TrainingDriver(ABC):
    """One rank's part in a training run. A trainer implements `run_main_rank` and `train`."""

    def __init__(
        self, world: World, stop: StopRequest, tracking: TrackingConfig, metrics: Path, energy_file: Path
    ) -> None:
        self.world, self.stop, self.metrics = world, stop, metrics
        self._tracking, self._energy_file = tracking, energy_file
        self._has_started = False

    @abstractmethod
    def run_main_rank(self) -> None:
        """Run the stage. Its work calls `open_trackers` and `train_on_all_ranks`, and exports the model."""

    @abstractmethod
    def train(self, logger: MetricsLogger) -> None:
        """Train on this rank until the last checkpoint is on disk, or raise `StoppedEarly` after an earlier one."""

    def check_result(self) -> None:  # noqa: B027 - optional
        """Raise, on every rank, if the finished training must give no model."""

    def run(self) -> None:
        try:
            if self.world.is_main:
                self.run_main_rank()
            elif self._broadcast_has_work(False):
                self._train_and_measure(None)
        except StoppedEarly as stopped:
            log.info(stopped)
            if self._has_started:
                self.stop.confirm()
        finally:
            if self.world.is_main and not self._has_started:
                self._broadcast_has_work(False)

    def open_trackers(self, settings: dict[str, Any], folder: Path, checkpoint: Path | None) -> closing[TrackerGroup]:
        """Restore the metrics from a checkpoint's folder, and start the trackers with that history."""
        restore_metrics(self.metrics, checkpoint)
        return closing(TrackerGroup(TrackedRun(settings, self._tracking, folder), read_metrics(self.metrics)))

    def train_on_all_ranks(self, trackers: TrackerGroup) -> dict[str, float]:
        """Release the waiting ranks and train with them. Returns the run's energy."""
        self._has_started = self._broadcast_has_work(True)
        return self._train_and_measure(trackers)

    def _broadcast_has_work(self, has_work: bool) -> bool:
        return self.world.any(has_work, long_timeout=True)

    def _train_and_measure(self, trackers: TrackerGroup | None) -> dict[str, float]:
        energy = EnergyTracker(self._tracking, self.world, self._energy_file)
        try:
            self.train(MetricsLogger(self.metrics, energy, trackers))
        except StoppedEarly:
            energy.read_totals(final=True)
            raise
        totals = energy.read_totals(final=True)
        self.check_result()
        return totals
