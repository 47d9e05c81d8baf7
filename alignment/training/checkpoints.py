"""Checkpoints that appear whole or not at all, and that load on any number of ranks, sharded or not.

Trainer's own are written in place, so a kill leaves half of one as the newest. They also lack a reference model that
follows the policy. These hold only what changes: under LoRA, the adapters.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from llm_foundry.shared.checkpoints import cause
from llm_foundry.shared.errors import FoundryError, first_line
from llm_foundry.shared.files import sync, write_json
from llm_foundry.shared.manifest import read_versioned
from llm_foundry.shared.world import World, reshard

FORMAT_VERSION = 1
_RECORD, _TENSORS = "checkpoint.json", "tensors"
_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module)\.")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    record: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.record["step"])

    def load(self, models: dict[str, Any], optimizer: Any, world: World) -> None:
        with self._reading():
            dcp.load(_weights(models), checkpoint_id=self.folder / _TENSORS, process_group=world.saving_group)
            state = {"optimizer": get_optimizer_state_dict(models["model"], optimizer)}
            planner = dcp.DefaultLoadPlanner(allow_partial_load=True)  # a weight that got no gradient has no state
            dcp.load(state, checkpoint_id=self.folder / _TENSORS, planner=planner, process_group=world.saving_group)
        assert planner.metadata
        stored, wanted = _state_keys(planner.metadata.state_dict_metadata), _state_keys(planner.state_dict)
        if lost := (stored - wanted if stored else wanted):  # loading passes over both in silence
            raise FoundryError(
                f"{self.folder} does not fit this run's optimizer: {min(lost)} would not be restored. "
                "Continue with the libraries that wrote it, or remove it."
            )
        set_optimizer_state_dict(models["model"], optimizer, state["optimizer"])

    def load_alone(self, model: Any) -> None:
        """Put the trained weights into a whole model, without the other ranks."""
        weights = dict(model.named_parameters())
        with self._reading():
            trained = {name: weights[name].detach() for name in self.record["trained"]}
            dcp.load({"model": trained}, checkpoint_id=self.folder / _TENSORS, no_dist=True)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except dcp.CheckpointException as error:
            why = first_line(cause(error))
            raise FoundryError(f"{self.folder} cannot be read ({why}). Restore it, or remove it.") from None


@dataclass(frozen=True)
class Checkpoints:
    root: Path

    def _folders(self) -> list[Path]:
        return sorted(self.root.glob("step-*"), key=lambda folder: int(folder.name.removeprefix("step-")))

    def newest(self) -> Checkpoint | None:
        for folder in self._folders()[-1:]:
            return Checkpoint(folder, read_versioned(folder / _RECORD, FORMAT_VERSION))
        return None

    def refresh(self, file: Path) -> None:
        """Replace the newest checkpoint's copy of a file."""
        sync(copy := shutil.copyfile(file, self.root / file.name))
        copy.replace(self._folders()[-1] / file.name)

    @contextmanager
    def saving(
        self, record: dict[str, Any], models: dict[str, Any], optimizer: Any, world: World, keep: int | None
    ) -> Iterator[Path]:
        """Give every rank a folder for its small files, and publish that once all have written."""
        partial, old = self.root / "partial", self.root / "old"
        if world.is_main:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
        world.wait_for_all()
        state = _weights(models) | {"optimizer": get_optimizer_state_dict(models["model"], optimizer)}
        try:
            dcp.save(state, checkpoint_id=partial / _TENSORS, process_group=world.saving_group)
        except dcp.CheckpointException as error:  # no Exception, and it hides a full disk
            raise cause(error) from None
        yield partial
        world.wait_for_all()
        if world.is_main:
            write_json(partial / _RECORD, {"format_version": FORMAT_VERSION, **record, "trained": list(state["model"])})
            for path in [*partial.iterdir(), partial]:
                sync(path)
            partial.rename(self.root / f"step-{record['step']}")
            sync(self.root)
            for folder in self._folders()[: -keep if keep else 0]:
                shutil.rmtree(old, ignore_errors=True)
                shutil.rmtree(folder.rename(old))
        world.wait_for_all()


def _state_keys(flat: dict[str, Any]) -> set[str]:
    return {key for key in flat if key.startswith("optimizer.state.")}


def _weights(models: dict[str, Any]) -> dict[str, Any]:
    """Return the tensors themselves, so that loading fills them."""
    for model in models.values():
        reshard(model)
    return {
        role: {
            _WRAPPERS.sub("", name): weight.detach()
            for name, weight in model.named_parameters()
            if weight.requires_grad or role != "model"
        }
        for role, model in models.items()
    }
