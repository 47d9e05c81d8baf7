"""What a run will do, worked out from its config, its data and its checkpoint before any weight exists."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from llm_foundry.distributed.feeding.dummy import DummyRows
from llm_foundry.distributed.feeding.masking import Masking
from llm_foundry.distributed.feeding.mixture import Mixture, open_rows
from llm_foundry.distributed.feeding.stream import Stream
from llm_foundry.distributed.modeling.architecture import check_row_length, describe_config, is_masked, model_config
from llm_foundry.distributed.modeling.weights import weight_files
from llm_foundry.distributed.operations.fp8 import MULTIPLE
from llm_foundry.distributed.saving.checkpoints import Checkpoint, find_checkpoint, newest
from llm_foundry.distributed.training.config import RunConfig, Training
from llm_foundry.shared.checkpoints import RECORD
from llm_foundry.shared.config import differences
from llm_foundry.shared.errors import UserError
from llm_foundry.shared.files import digest, file_identity
from llm_foundry.shared.logs import log
from llm_foundry.shared.tokenizer_files import check_beside, load_tokenizer, tokenizer_hash, vocabulary_size
from llm_foundry.shared.tokens.dataset import TokenDataset, longest_row

_NOT_PART_OF_THE_RESULT = ("max_minutes", "ddp_timeout", "dataloader_num_workers", "profile_step")
_LEAVE_THE_WEIGHTS_ALONE = (
    *("logging_steps", "eval_steps", "eval_max_rows", "per_device_eval_batch_size", "max_skipped_steps"),
    *("save_steps", "save_total_limit", "milestone_steps"),
    *("use_cpu", "gradient_checkpointing", "torch_compile", "torch_compile_backend", "attn_implementation"),
    *("use_liger_kernel", "use_recurrent_kernels", "use_grouped_mm"),
)


@dataclass(frozen=True)
class Plan:
    run: str
    """Names the run for its whole life: the hash of the settings that it began with."""
    settings: dict[str, Any]
    """What a user chose that bears on the result, without paths. It is the same for any number of ranks."""
    model_config: Any
    tokenizer: Any | None
    mixture: Mixture
    masking: Masking | None
    validation: list[TokenDataset]
    start: Checkpoint | None
    total_steps: int
    streams: list[Stream]
    """The order of the data over the run's whole life. The last one applies from now on."""
    paths: dict[str, str]
    """Where each source of those streams lies, seen from the checkpoints' folder."""

    @property
    def progress(self) -> dict[str, Any]:
        return dict(self.start.record["progress"]) if self.start else {}

    def record(self, ranks: int) -> dict[str, Any]:
        """Return what each checkpoint says about the run."""
        order = {"total_steps": self.total_steps, "streams": [asdict(stream) for stream in self.streams]}
        run = {"run": self.run, "rewinds": self.settings["rewinds"], "ranks": ranks, "settings": self.settings}
        return run | order | {"paths": self.paths}

    def data_table(self) -> list[str]:
        """Say what each source will have given by the last step."""
        rows, mixture = self.streams[-1].rows_before(self.total_steps + 1), self.mixture
        tokens = [count * dataset.tokens_per_row for count, dataset in zip(rows, mixture.datasets, strict=True)]
        return [
            f"{source.path}: {own:,.0f} tokens ({own / max(sum(tokens), 1):.1%}), {count / size:.2f} epochs"
            for source, own, count, size in zip(mixture.sources, tokens, rows, mixture.sizes, strict=True)
        ]


def own_checkpoints(config: RunConfig) -> RunConfig:
    """Move the checkpoints to a subfolder that is named after all that decides the trained weights."""
    name = config.tokenizer or config.model.get("name_or_path")
    tokenizer = load_tokenizer(name) if name and config.dummy_seq_len else None
    data = [dataset.identity() for dataset in _training_data(config, tokenizer)]
    shares = [[source.weight, source.epochs] for source in config.sources]
    # Defaults are left out, so that a release with a new setting keeps the name.
    training = {key: value for key, value in asdict(config.training).items() if value != getattr(Training(), key)}
    ignored = [*_NOT_PART_OF_THE_RESULT, *_LEAVE_THE_WEIGHTS_ALONE]
    ignored += ["per_device_train_batch_size"] if config.training.global_batch_tokens else []
    training = {key: value for key, value in training.items() if key not in ignored}
    model = {key: value for key, value in config.model.items() if key not in ("name_or_path", "config_file")}
    files = [_initial_weights(config), (path := config.model.get("config_file")) and file_identity(Path(path))]
    origin = config.branch_from and config.branch_from.name
    return replace(config, checkpoint=config.checkpoint / digest([model, files, training, data, shares, origin])[:12])


def make_plan(config: RunConfig, ranks: int) -> Plan:
    name = config.tokenizer or config.model.get("name_or_path")
    tokenizer = load_tokenizer(name) if name else None
    mixture = Mixture(config.sources, _training_data(config, tokenizer))
    validation = open_rows(config.validation) if config.validation else []
    encoded_with = mixture.datasets[0].manifest["tokenizer"]
    architecture = model_config(config.model, encoded_with["vocab_size"], tokenizer)
    if config.tokenizer:
        check_beside(tokenizer, architecture, "The model would be used with other tokens than it is trained on.")
    masking = check_data(architecture, tokenizer, [*mixture.datasets, *validation], config.training)
    own = newest(config.checkpoint)
    start = own or (find_checkpoint(config.branch_from) if config.branch_from else None)
    sources = list(zip(mixture.names, config.sources, strict=True))
    settings = {
        "model": describe_config(architecture),
        "initial_weights": _initial_weights(config),
        "branched_from": _origin(config, own, start),
        "tokenizer": encoded_with["hash"],
        "training": {
            key: value for key, value in asdict(config.training).items() if key not in _NOT_PART_OF_THE_RESULT
        },
        "data": [[name, source.weight, source.epochs] for name, source in sources],
        "dummy_data": bool(config.dummy_seq_len),
        "rewinds": own.record["rewinds"] if own else 0,
        "validation": [dataset.identity() for dataset in validation],
    }
    if start:
        _check_same_model(start, settings)
    batch_rows = _batch_rows(config.training, mixture.seq_len, ranks, start, is_branching=own is None)
    total_steps, streams = _data_order(mixture, config.training, settings, batch_rows, start)
    if (warmup := config.training.warmup_steps) >= total_steps > 0:
        log.warning(f"training.warmup_steps ({warmup:,}) covers all {total_steps:,} steps, so the rate never decays.")
    root = config.checkpoint.resolve()
    places = (
        {name: start.folder.resolve().parent / path for name, path in start.record["paths"].items()} if start else {}
    )
    places |= {name: Path(source.path).expanduser().resolve() for name, source in sources}
    return Plan(
        run=own.record["run"] if own else digest([settings, batch_rows]),
        settings=settings,
        model_config=architecture,
        tokenizer=tokenizer,
        mixture=mixture,
        masking=masking,
        validation=validation,
        start=start,
        total_steps=total_steps,
        streams=streams,
        paths={name: os.path.relpath(place, root) for name, place in places.items()},
    )


def _training_data(config: RunConfig, tokenizer: Any | None) -> list[TokenDataset]:
    if not config.dummy_seq_len:
        return open_rows([source.path for source in config.sources])
    if tokenizer is None:
        return [DummyRows(config.dummy_seq_len, {"hash": None, "vocab_size": config.model.get("vocab_size", 32_000)})]
    return [
        DummyRows(config.dummy_seq_len, {"hash": tokenizer_hash(tokenizer), "vocab_size": vocabulary_size(tokenizer)})
    ]


def check_data(
    architecture: Any, tokenizer: Any | None, datasets: list[TokenDataset], training: Training
) -> Masking | None:
    """Refuse data that does not suit the model. Returns how to mask its rows, if it is an encoder."""
    expected = datasets[0].manifest["tokenizer"]["hash"] if tokenizer is None else tokenizer_hash(tokenizer)
    for dataset in datasets:
        if dataset.manifest["tokenizer"]["hash"] != expected:
            other = datasets[0].folder if tokenizer is None else tokenizer.name_or_path
            raise UserError(f"{dataset.folder} was encoded with another tokenizer than {other}.")
        if dataset.packed and is_masked(architecture):
            raise UserError(
                f"{dataset.folder} is packed, but {architecture.model_type} is a masked language model, which takes "
                "the windows of encode.py --max-length. For another kind of model, set model.model_type."
            )
        if training.fp8 and (length := longest_row([dataset])) % MULTIPLE:
            raise UserError(
                f"training.fp8 needs rows of a multiple of {MULTIPLE} tokens, and {dataset.folder} has {length:,}."
            )
    check_row_length(architecture, longest_row(datasets))
    return Masking.of(tokenizer, training.masking_prob, training.seed) if is_masked(architecture) else None


def _origin(config: RunConfig, own: Checkpoint | None, start: Checkpoint | None) -> Any:
    """Return the run and step that this run branched from. Once it has checkpoints, the origin may be gone."""
    if own is None:
        return [start.record["run"], start.step] if start else None
    origin = own.record["settings"]["branched_from"]
    if config.branch_from and origin is None:
        raise UserError(
            f"{config.checkpoint} holds a run that is no branch. Give the branch a --checkpoint of its own."
        )
    if config.branch_from and (config.branch_from / RECORD).exists():
        named = Checkpoint.open(config.branch_from)
        if [named.record["run"], named.step] != origin:
            raise UserError(f"{config.checkpoint} holds a branch of another checkpoint. Choose a new --checkpoint.")
    return origin


def _initial_weights(config: RunConfig) -> list[str] | None:
    name = config.model.get("name_or_path")
    return [file_identity(Path(file)) for file in weight_files(name)] if name else None


def _check_same_model(start: Checkpoint, settings: dict[str, Any]) -> None:
    stored = start.record["settings"]
    # A newer transformers adds and drops config keys. That alone must not strand a checkpoint.
    shared = stored["model"].keys() & settings["model"].keys() - {"router_aux_loss_coef"}  # a setting of the loss
    old, new = ({key: side["model"][key] for key in shared} for side in (stored, settings))
    if stored["dummy_data"] != settings["dummy_data"]:
        problem = (
            "a run on dummy data" if stored["dummy_data"] else "a run on real data, which --dummy-data would spoil"
        )
    elif (stored["training"]["optim"] == "muon") != (settings["training"]["optim"] == "muon"):
        problem = f"a run with another training.optim, and holds state for {stored['training']['optim']} only"
    elif stored["tokenizer"] != settings["tokenizer"]:
        problem = "another tokenizer"
    elif changes := differences(old, new):
        problem = f"another model ({'; '.join(changes[:5])})"
    elif stored["initial_weights"] != settings["initial_weights"]:
        problem = "a run from other initial weights (model.name_or_path)"
    else:
        return
    raise UserError(
        f"{start.folder} belongs to {problem}. Choose another --checkpoint; --overwrite never removes checkpoints."
    )


def _batch_rows(training: Training, seq_len: int, ranks: int, start: Checkpoint | None, is_branching: bool) -> int:
    """Return the rows in a global batch. A run keeps them when it moves to another number of ranks."""
    rows_per_pass = training.per_device_train_batch_size * ranks
    kept = start.record["streams"][-1]["batch_rows"] if start else None
    if tokens := training.global_batch_tokens:
        if tokens % (rows_per_pass * seq_len) and tokens != (kept or 0) * seq_len:
            raise UserError(
                f"training.global_batch_tokens ({tokens:,}) must be a multiple of per_device_train_batch_size x "
                f"row length x ranks ({training.per_device_train_batch_size} x {seq_len} x {ranks} = "
                f"{rows_per_pass * seq_len:,})."
            )
        return tokens // seq_len
    rows = rows_per_pass * (training.gradient_accumulation_steps or 1)
    if start and kept:
        before = start.record["settings"]["training"]
        per_rank = before["per_device_train_batch_size"] * (before["gradient_accumulation_steps"] or 1)
        unchanged = per_rank * ranks == rows
        if unchanged or (start.record["ranks"] != ranks and not is_branching):
            if not unchanged and rows != kept:
                log.warning(
                    f"On other ranks, the global batch stays at {kept} rows. "
                    "To change it, set training.global_batch_tokens."
                )
            return int(kept)
    return rows


def _data_order(
    mixture: Mixture, training: Training, settings: dict[str, Any], batch_rows: int, start: Checkpoint | None
) -> tuple[int, list[Stream]]:
    """Return the last step and the streams. Each source goes on where it was, so no row repeats early."""
    done, streams = (start.step, start.streams) if start else (0, [])
    if start and streams[-1].batch_rows == batch_rows:
        old, new = (
            [side["data"], *(side["training"][key] for key in ("seed", "max_steps", "num_train_epochs"))]
            for side in (start.record["settings"], settings)
        )
        if old == new:
            return start.record["total_steps"], streams
    given: dict[str, int] = {}
    for stream, end in zip(streams, [*(later.first_step for later in streams[1:]), done + 1], strict=False):
        given.update(zip(stream.names, stream.rows_before(end), strict=True))
    used = [given.get(name, 0) for name in mixture.names]
    left = mixture.steps_left(training, batch_rows, done, used)
    if start and left < 0:
        raise UserError(
            f"{start.folder} is past the run's last step, {done + left}. "
            "Raise training.max_steps, or choose another --checkpoint."
        )
    rates = mixture.rates(left * batch_rows, used)
    stream = Stream(done + 1, batch_rows, training.seed, mixture.names, mixture.sizes, rates, used)
    if not streams:
        return left, [stream]
    stream = replace(stream, skipped=streams[-1].skipped)
    same = replace(streams[-1], first_step=done + 1, used=used) == stream
    return done + left, streams if same else [*streams, stream]
