"""A run's identity: the hashes of its inputs, and the check that a checkpoint belongs to it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from llm_foundry.distributed import training_config
from llm_foundry.distributed.checkpointing.history import POSITION_KEYS
from llm_foundry.distributed.checkpointing.loader import Checkpoint, find_newest
from llm_foundry.distributed.modeling.architecture import get_user_keys, load_pretrained_config
from llm_foundry.distributed.modeling.special_ids import get_token_role
from llm_foundry.distributed.modeling.weights import fetch_weight_files
from llm_foundry.distributed.run_config import PretrainingConfig
from llm_foundry.distributed.training.schedule import get_lr_factor
from llm_foundry.shared.models.files import hash_model_files
from llm_foundry.shared.models.migration import identify_model, iter_legacy_identities
from llm_foundry.shared.tokens.dataset import TokenDataset, hash_datasets
from llm_foundry.shared.utils.config import diff_settings
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest, identify_file

_BASE = "model.name_or_path"


@dataclass(frozen=True)
class InitialWeights:
    """The pretrained model that a run starts from."""

    folder: Path
    files: list[str]
    """Its weights and its config. Another file that appears beside them must not strand a run."""

    @classmethod
    def from_config(cls, config: PretrainingConfig) -> "InitialWeights | None":
        if not (name := config.model.get("name_or_path")):
            return None
        load_pretrained_config(name)
        weights = [Path(file) for file in fetch_weight_files(name)]
        return cls(weights[0].parent, ["config.json", *(path.name for path in weights)])

    @cached_property
    def content(self) -> str:
        return self._content_in(hash_model_files(self.folder))

    def identity(self, recorded: Any) -> Any:
        """Return its `hash_model_files`, or the one that a run has `recorded` if that is of the same model."""
        if isinstance(recorded, dict) and self._content_in(recorded) == self.content:
            return recorded
        return identify_model(self.folder, recorded)

    def _content_in(self, identity: dict[str, str]) -> str:
        return digest([identity.get(name) for name in self.files])


def hash_inputs(base: InitialWeights | None, datasets: list[TokenDataset]) -> dict[str, str]:
    """Return hashes of all the bytes that a run is trained from, as `StageJob.contents` has them."""
    return hash_datasets(datasets) | ({_BASE: base.content} if base else {})


def has_changed(start: Checkpoint, contents: dict[str, str]) -> bool:
    before = start.record.get("contents", {})
    return any(before.get(name, content) != content for name, content in contents.items())


def choose_separate_run_folder(config: PretrainingConfig, datasets: list[TokenDataset]) -> Path:
    """Return a subfolder that is named after all that decides the weights at the end of the run or its first phase."""
    ignored = [*training_config.EXCLUDED_FROM_RUN_NAME]
    ignored += ["per_device_train_batch_size"] if config.training.global_batch_tokens else []
    defaults = training_config.TrainingConfig().to_settings()
    training = {key: value for key, value in config.training.to_settings().items() if key not in ignored}
    training = {key: value for key, value in training.items() if (key, value) not in defaults.items()}
    model = {key: value for key, value in config.model.items() if key not in ("name_or_path", "config_file")}
    config_file = (path := config.model.get("config_file")) and identify_file(Path(path))
    data = [dataset.identity() for dataset in datasets]
    shares = [[source.weight, source.epochs] for source in config.sources]
    origin = config.branch_from and config.branch_from.name
    if phase := config.phase:  # the rate, since later phases may lengthen its schedule
        training["phase"] = [phase.rope, get_lr_factor(phase.steps[-1], 0, config.training, phase)[0]]

    def folder(weights: Any) -> Path:
        return config.checkpoint / digest([model, [weights, config_file], training, data, shares, origin])[:12]

    base = InitialWeights.from_config(config)
    contents = hash_inputs(base, datasets)
    usual = folder(base and base.content)
    if base:
        usual = next((path for path in map(folder, iter_legacy_identities(base.folder)) if path.exists()), usual)
    by_content = folder(contents)  # for inputs that were made again under their old fingerprints
    is_taken = by_content.exists() or ((latest := find_newest(usual)) and has_changed(latest, contents))
    return by_content if is_taken else usual


def check_same_model(
    start: Checkpoint, settings: dict[str, Any], config: PretrainingConfig, base: InitialWeights | None
) -> None:
    stored = start.record["settings"]
    # A newer transformers adds and drops config keys. That alone must not strand a checkpoint.
    keys = settings["model"].keys() & {*stored["model"], *get_user_keys(config.model)}
    keys -= {"router_aux_loss_coef"}  # a setting of the loss
    keys -= set(POSITION_KEYS if config.phase else ())
    sides = ({key: side["model"].get(key) for key in keys} for side in (stored, settings))
    old, new = (_drop_special_ids(side, base is None) for side in sides)
    if stored["dummy_data"] != settings["dummy_data"]:
        data = "dummy data" if stored["dummy_data"] else "real data, which --dummy-data would spoil"
        problem = f"a run on {data}"
    elif (stored["training"]["optim"] == "muon") != (settings["training"]["optim"] == "muon"):
        problem = f"a run with another training.optim, and holds state for {stored['training']['optim']} only"
    elif stored["tokenizer"] != settings["tokenizer"]:
        problem = "another tokenizer"
    elif changes := diff_settings(old, new):
        problem = f"another model ({'; '.join(changes[:5])})"
    elif stored["initial_weights"] != settings["initial_weights"] or has_changed(start, hash_inputs(base, [])):
        problem = "a run from other initial weights (model.name_or_path)"
    elif changes := diff_settings(_get_trained_part(stored), _get_trained_part(settings)):
        raise UserError(
            f"{start.folder} belongs to a run that trains other weights ({'; '.join(changes[:5])}). To go on from it, "
            "give its exported model as model.name_or_path, with another --checkpoint."
        )
    else:
        return
    advice = "Choose another --checkpoint; --overwrite never removes checkpoints."
    raise UserError(f"{start.folder} belongs to {problem}. {advice}")


def _get_trained_part(settings: dict[str, Any]) -> dict[str, Any]:
    training = settings["training"]
    patterns = sorted(set(training.get("train_only", ())))
    return {"train_only": patterns, "lora": training.get("lora"), "new_tokens": settings.get("new_tokens")}


def _drop_special_ids(values: dict[str, Any], with_pad: bool) -> dict[str, Any]:
    """Leave out the special ids, which follow the tokenizer. The pad id alone shapes a new model's weights."""
    return {
        key: _drop_special_ids(value, with_pad) if isinstance(value, dict) else value
        for key, value in values.items()
        if not get_token_role(key) or (with_pad and key == "pad_token_id")
    }
