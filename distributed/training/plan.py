"""The training plan: what a run will do, from its config, data and checkpoint, before any weight exists."""

import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from llm_foundry.distributed.checkpointing.export import ModelArtifacts
from llm_foundry.distributed.checkpointing.history import POSITION_KEYS, Stretch, make_stretch, read_stretches
from llm_foundry.distributed.checkpointing.loader import Checkpoint, find_checkpoint
from llm_foundry.distributed.dataloader.masking import MlmMasker
from llm_foundry.distributed.dataloader.mixture import DataMixture
from llm_foundry.distributed.modeling.architecture import describe_config
from llm_foundry.distributed.run_config import PretrainingConfig
from llm_foundry.distributed.training.batch_size import plan_batch_rows
from llm_foundry.distributed.training.identity import check_same_model, has_changed, hash_inputs
from llm_foundry.distributed.training.inputs import TrainingInputs, open_inputs
from llm_foundry.distributed.training.loop import TrainState
from llm_foundry.shared.models.checkpoints import RECORD
from llm_foundry.shared.stages.manifest import Manifest
from llm_foundry.shared.tokens.dataset import TokenDataset
from llm_foundry.shared.training.divergence import DivergenceDetector
from llm_foundry.shared.training.stream import DataStream
from llm_foundry.shared.utils.config import diff_settings
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.logs import log


@dataclass(frozen=True)
class TrainingPlan:
    """A run's model config, data order, length and starting checkpoint."""

    run: str
    """Names the run for its whole life: the hash of the settings that it began with."""
    settings: dict[str, Any]
    """What a user chose that bears on the result, without paths. It is the same for any number of ranks."""
    contents: dict[str, str]
    """Hashes of the initial weights and of the training data."""
    artifacts: ModelArtifacts
    mixture: DataMixture
    masking: MlmMasker | None
    validation: list[TokenDataset]
    start: Checkpoint | None
    total_steps: int
    streams: list[DataStream]
    """The order of the data over the run's whole life. The last one applies from now on."""
    paths: dict[str, str]
    """Where each source of those streams lies, seen from the checkpoints' folder."""
    stretches: list[Stretch]
    phase_record: dict[str, Any] = field(default_factory=dict)
    """What a checkpoint says about all phases, if this is the plan of one."""

    def get_initial_state(self) -> TrainState:
        """Return how far the run is as it starts."""
        if self.start is None:
            is_pretrained = self.settings["initial_weights"] is not None
            return TrainState(unlogged={"step": 0, "tokens": 0} if is_pretrained and self.validation else None)
        stored = self.start.record["progress"]
        divergence = DivergenceDetector(**stored.get("divergence", {}))
        before = _get_loss_inputs(read_stretches(self.start)[-1], self.start.streams[-1])
        if before != _get_loss_inputs(self.stretches[-1], self.streams[-1]):
            divergence.reset_baseline()
        return TrainState(**stored | {"divergence": divergence})

    def to_record(self, ranks: int) -> dict[str, Any]:
        """Return what each checkpoint says about the run."""
        order = {"total_steps": self.total_steps, "streams": [asdict(stream) for stream in self.streams]}
        run = {"run": self.run, "rewinds": self.settings["rewinds"], "ranks": ranks, "settings": self.settings}
        contents = (self.start.record.get("contents", {}) if self.start else {}) | self.contents
        sources = (self.start.record.get("sources", {}) if self.start else {}) | self.mixture.measure_sources()
        data = {"stretches": self.stretches, "contents": contents, "paths": self.paths, "sources": sources}
        return run | order | data | self.phase_record

    def describe_data(self) -> list[str]:
        """Say what each source will have given by the last step."""
        return self.mixture.describe(self.streams[-1].count_rows_before(self.total_steps + 1))


def make_plan(config: PretrainingConfig, ranks: int, own: Checkpoint | None, stored: Manifest | None) -> TrainingPlan:
    """Plan a run or a phase. `own` is the checkpoint to continue from, and `stored` the output folder's job."""
    inputs = open_inputs(config)
    start = own or (find_checkpoint(config.branch_from) if config.branch_from else None)
    settings, mixture = _collect_settings(config, inputs, own, start, stored), inputs.mixture
    if start:
        check_same_model(start, settings, config, inputs.base)
    remade = [dataset for dataset in mixture.datasets if start and _was_remade(dataset, start)]
    if own and remade:
        raise UserError(
            f"{remade[0].folder} holds other tokens than when {own.folder} was trained on it. Restore it, or choose "
            "another --checkpoint, with --branch-from to go on from these weights."
        )
    batch_rows = plan_batch_rows(config, mixture.seq_len, ranks, None if config.phase else start, own is None)
    total_steps, streams = _plan_data_order(mixture, config, settings, batch_rows, start, bool(remade))
    if not config.phase and (warmup := config.training.warmup_steps) >= total_steps > 0:
        log.warning(f"training.warmup_steps ({warmup:,}) covers all {total_steps:,} steps, so the rate never decays.")
    return TrainingPlan(
        run=own.record["run"] if own else digest([settings, batch_rows]),
        settings=settings,
        contents=hash_inputs(inputs.base, mixture.datasets),
        artifacts=inputs.artifacts,
        mixture=mixture,
        masking=inputs.masking,
        validation=inputs.validation,
        start=start,
        total_steps=total_steps,
        streams=streams,
        paths=_locate_sources(config, mixture, start),
        stretches=_plan_stretches(start, settings, mixture, batch_rows, total_steps, bool(remade)),
    )


def _collect_settings(
    config: PretrainingConfig,
    inputs: TrainingInputs,
    own: Checkpoint | None,
    start: Checkpoint | None,
    stored: Manifest | None,
) -> dict[str, Any]:
    """Return the run's settings. Where one can be written in two ways, it stays as the run has recorded it."""
    recorded = (start.record if start else stored or {}).get("settings", {}).get("initial_weights")
    earlier: Any = {} if config.phase else stored or (own.record if own else {})
    mixture = inputs.mixture
    settings = {
        "model": describe_config(inputs.artifacts.config),
        "initial_weights": inputs.base and inputs.base.identity(recorded),
        "branched_from": _find_branch_origin(config, own, start),
        "tokenizer": mixture.datasets[0].manifest["tokenizer"]["hash"],
        "training": config.training.to_settings(earlier.get("settings", {}).get("training")),
        "data": [[name, each.weight, each.epochs] for name, each in zip(mixture.names, config.sources, strict=True)],
        "dummy_data": bool(config.dummy_seq_len),
        "rewinds": own.record["rewinds"] if own else 0,
        "validation": [dataset.identity() for dataset in inputs.validation],
    }
    settings |= {"pinned_tokenizer": True} if inputs.has_pinned_tokenizer else {}
    if "new_tokens" in config.training.train_only:
        settings["new_tokens"] = digest(inputs.artifacts.new_tokens)
    return settings | ({"phase": config.phase.number} if config.phase else {})


def _locate_sources(config: PretrainingConfig, mixture: DataMixture, start: Checkpoint | None) -> dict[str, str]:
    """Return where the run's earlier and present sources lie, seen from the checkpoints' folder."""
    paths = start.record["paths"] if start else {}
    places = {name: start.folder.resolve().parent / path for name, path in paths.items() if start}
    for name, source in zip(mixture.names, config.sources, strict=True):
        places[name] = Path(source.path).expanduser().resolve()
    return {name: os.path.relpath(place, config.checkpoint.resolve()) for name, place in places.items()}


def _find_branch_origin(config: PretrainingConfig, own: Checkpoint | None, start: Checkpoint | None) -> Any:
    """Return the run and step that this run branched from. Once it has checkpoints, the origin may be gone."""
    if own is None:
        return [start.record["run"], start.step] if start else None
    origin = own.record["settings"]["branched_from"]
    if config.branch_from and origin is None:
        advice = "Give the branch a --checkpoint of its own."
        raise UserError(f"{config.checkpoint} holds a run that is no branch. {advice}")
    if config.branch_from and (config.branch_from / RECORD).exists():
        named = Checkpoint.open(config.branch_from)
        if [named.record["run"], named.step] != origin:
            raise UserError(f"{config.checkpoint} holds a branch of another checkpoint. Choose a new --checkpoint.")
    return origin


def _was_remade(dataset: TokenDataset, start: Checkpoint) -> bool:
    """Tell whether data has other content under the same fingerprint. Without checksums, only its size can show it."""
    sizes = {name: size for stream in start.streams for name, size in zip(stream.names, stream.sizes, strict=True)}
    return has_changed(start, dataset.contents()) or sizes.get(dataset.key, len(dataset)) != len(dataset)


def _plan_stretches(
    start: Checkpoint | None,
    settings: dict[str, Any],
    mixture: DataMixture,
    batch_rows: int,
    last: int,
    is_remade: bool,
) -> list[Stretch]:
    """Return the run's history with the coming steps. A change that no step would follow is refused."""
    first_step = start.step + 1 if start else 1
    coming, changes = make_stretch(first_step, batch_rows, settings), []
    if start:
        before = make_stretch(first_step, start.streams[-1].batch_rows, start.record["settings"])
        if first_step > last and coming["training"]["lr_scheduler_type"].startswith("constant"):
            before["training"] |= {key: coming["training"][key] for key in ("max_steps", "num_train_epochs")}
        changes = diff_settings(before | {"data": None}, coming | {"data": None})
        changes += ["other data"] * (is_remade or before["data"] != coming["data"])
        # runs/outlines.py has compared the steps of a phase, but not those that a branch takes over.
        is_compared = "phase" in settings and settings["branched_from"] != [start.record["run"], start.step]
        if not changes or (first_step > last and is_compared):
            return read_stretches(start)
        if first_step > last:
            raise UserError(
                f"{start.folder} has no step left to train with the changes ({'; '.join(changes[:5])}). Choose another "
                f"--checkpoint for a new run, or raise {_name_length(settings)}. "
                "export.py gives its weights as they are."
            )
    for source, dataset in zip(coming["data"], mixture.datasets, strict=True):
        source |= {"input": dataset.identity(), "contents": dataset.contents()}
    return [*(read_stretches(start) if start else ()), coming]


def _name_length(settings: dict[str, Any]) -> str:
    return "a phase's steps" if "phase" in settings else "training.max_steps"


def _get_loss_inputs(stretch: Stretch, stream: DataStream) -> list[Any]:
    """Return what makes a step's loss, or its noise, differ for the same weights."""
    keys = ("masking_prob", "ignore_token_ids", *POSITION_KEYS)
    shares = [round(rate / sum(stream.rates), 2) for rate in stream.rates]
    return [stretch["data"], stream.batch_rows, shares, *(stretch["training"].get(key) for key in keys)]


def _plan_data_order(
    mixture: DataMixture,
    config: PretrainingConfig,
    settings: dict[str, Any],
    batch_rows: int,
    start: Checkpoint | None,
    is_remade: bool,
) -> tuple[int, list[DataStream]]:
    """Return the last step and the streams. Each source goes on where it was, so no row repeats early."""
    training, phase = config.training, config.phase
    done, streams = (start.step, start.streams) if start else (0, [])
    if start and streams[-1].batch_rows == batch_rows and not (is_remade or phase):
        keys, sides = ("seed", "max_steps", "num_train_epochs"), (start.record["settings"], settings)
        old, new = ([side["data"], *(side["training"][key] for key in keys)] for side in sides)
        if old == new:
            return start.record["total_steps"], streams
    given: dict[str, int] = {}
    for stream, end in zip(streams, [*(later.first_step for later in streams[1:]), done + 1], strict=False):
        given.update(zip(stream.names, stream.count_rows_before(end), strict=True))
    used = [given.get(name, 0) for name in mixture.names]
    left = mixture.count_steps_left(training, batch_rows, done, used)
    if start and left < 0:
        advice = f"Raise {_name_length(settings)}, or choose another --checkpoint."
        raise UserError(f"{start.folder} is past the run's last step, {done + left}. {advice}")
    # A phase's epochs count from its own start.
    steps, counted = (len(phase.steps), [0] * len(used)) if phase else (left, used)
    rates = mixture.get_rates(steps * batch_rows, counted)
    stream = DataStream(done + 1, batch_rows, training.seed, mixture.names, mixture.sizes, rates, used)
    if not streams:
        return left, [stream]
    stream = replace(stream, skipped=streams[-1].skipped)
    same = replace(streams[-1], first_step=done + 1, used=used) == stream
    return done + left, streams if same else [*streams, stream]
