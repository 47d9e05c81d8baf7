"""What a run will do, worked out from its config, its data and its checkpoint before any weight exists."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from llm_foundry.distributed.feeding.mixture import Mixture, open_rows
from llm_foundry.distributed.feeding.stream import Stream
from llm_foundry.distributed.modeling.architecture import check_row_length, describe_config, model_config
from llm_foundry.distributed.modeling.weights import weight_files
from llm_foundry.distributed.training.checkpoints import Checkpoint, newest
from llm_foundry.distributed.training.config import RunConfig, Training
from llm_foundry.shared.config import differences
from llm_foundry.shared.errors import UserError
from llm_foundry.shared.files import file_identity
from llm_foundry.shared.tokenizer_files import load_tokenizer, tokenizer_hash
from llm_foundry.shared.tokens.dataset import TokenDataset


@dataclass(frozen=True)
class Plan:
    model_config: Any
    tokenizer: Any | None
    mixture: Mixture
    validation: list[TokenDataset]
    settings: dict[str, Any]
    """Everything that a user chose, without paths. It is the same for any number of ranks."""
    start: Checkpoint | None
    total_steps: int
    streams: list[Stream]
    """The order of the data over the run's whole life. The last one applies from now on."""

    def data_table(self) -> list[str]:
        """Say what each source will have given by the last step."""
        rows = self.streams[-1].rows_before(self.total_steps + 1)
        tokens = [count * dataset.tokens_per_row for count, dataset in zip(rows, self.mixture.datasets, strict=True)]
        return [
            f"{source.path}: {own:,.0f} tokens ({own / sum(tokens):.1%}), {count / size:.2f} epochs"
            for source, own, count, size in zip(self.mixture.sources, tokens, rows, self.mixture.sizes, strict=True)
        ]


def make_plan(config: RunConfig, ranks: int) -> Plan:
    mixture = Mixture(config.sources, open_rows([source.path for source in config.sources]))
    validation = open_rows(config.validation) if config.validation else []
    encoded_with = mixture.datasets[0].manifest["tokenizer"]
    tokenizer = _tokenizer(config, [*mixture.datasets, *validation])
    architecture = model_config(config.model, encoded_with["vocab_size"], tokenizer)
    check_row_length(architecture, max(dataset.seq_len or 0 for dataset in [*mixture.datasets, *validation]))
    settings = {
        "model": describe_config(architecture),
        "initial_weights": _initial_weights(config),
        "tokenizer": encoded_with["hash"],
        "training": asdict(config.training),
        "data": [
            [name, source.weight, source.epochs] for name, source in zip(mixture.names, config.sources, strict=True)
        ],
        "validation": [dataset.identity() for dataset in validation],
    }
    if start := newest(config.checkpoint):
        _check_same_model(start, settings)
    batch_rows = _batch_rows(config.training, mixture.seq_len, ranks, start)
    total_steps = mixture.total_steps(config.training, batch_rows)
    if start and start.step > total_steps:
        raise UserError(
            f"{start.folder} is past the run's last step, {total_steps}. "
            "Raise training.max_steps, or choose another --checkpoint."
        )
    streams = _streams(mixture, config.training.seed, batch_rows, total_steps, start)
    return Plan(architecture, tokenizer, mixture, validation, settings, start, total_steps, streams)


def _tokenizer(config: RunConfig, datasets: list[TokenDataset]) -> Any | None:
    name = config.tokenizer or config.model.get("name_or_path")
    tokenizer = load_tokenizer(name) if name else None
    expected = tokenizer_hash(tokenizer) if name else datasets[0].manifest["tokenizer"]["hash"]
    for dataset in datasets:
        if dataset.manifest["tokenizer"]["hash"] != expected:
            raise UserError(f"{dataset.folder} was encoded with another tokenizer than {name or datasets[0].folder}.")
    return tokenizer


def _initial_weights(config: RunConfig) -> list[str] | None:
    name = config.model.get("name_or_path")
    return [file_identity(Path(file)) for file in weight_files(name)] if name else None


def _check_same_model(start: Checkpoint, settings: dict[str, Any]) -> None:
    stored = start.record["settings"]
    # A newer transformers adds and drops config keys. That alone must not strand a checkpoint.
    shared = stored["model"].keys() & settings["model"].keys()
    old, new = ({key: side["model"][key] for key in shared} for side in (stored, settings))
    if stored["tokenizer"] != settings["tokenizer"]:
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


def _batch_rows(training: Training, seq_len: int, ranks: int, start: Checkpoint | None) -> int:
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
        if start.record["ranks"] != ranks or per_rank * ranks == rows:
            return int(kept)
    return rows


def _streams(mixture: Mixture, seed: int, batch_rows: int, total_steps: int, start: Checkpoint | None) -> list[Stream]:
    rates = mixture.rates(total_steps * batch_rows)
    new = Stream(1, batch_rows, seed, mixture.names, mixture.sizes, rates, [0] * len(rates))
    if start is None:
        return [new]
    streams = [Stream(**stream) for stream in start.record["streams"]]
    if replace(streams[-1], first_step=1, used=new.used) == new:
        return streams
    # Each source goes on where it was, so that a new mixture repeats no row early.
    used: dict[str, int] = {}
    for stream, end in zip(streams, [*(later.first_step for later in streams[1:]), start.step + 1], strict=True):
        used.update(zip(stream.names, stream.rows_before(end), strict=True))
    return [*streams, replace(new, first_step=start.step + 1, used=[used.get(name, 0) for name in new.names])]
