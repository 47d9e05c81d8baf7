"""The data mixture: turns the sources' weights or epochs into a run's length and each source's sampling rate."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llm_foundry.distributed.run_config import MixtureSource, PretrainingConfig, parse_sources
from llm_foundry.distributed.training_config import TrainingConfig
from llm_foundry.shared.tokens.dataset import TokenDataset, get_max_length, open_datasets, refuse_repeats
from llm_foundry.shared.utils.config import check_keys, read_config
from llm_foundry.shared.utils.errors import UserError

_RATE_RESOLUTION = 1 << 40


def open_row_datasets(specs: list[str]) -> list[TokenDataset]:
    """Open data sets whose rows have a known greatest length."""
    datasets = open_datasets(specs)
    for number, dataset in enumerate(datasets):
        if dataset.seq_len is None:
            raise UserError(f"{dataset.folder} is not packed. Run pack.py on it, or encode it with --max-length.")
        if dataset.identity() in [other.identity() for other in datasets[:number]]:
            raise UserError(f"{dataset.folder} is given twice. To repeat it, give it epochs in [[data.sources]].")
    return datasets


def open_validation_datasets(specs: list[str]) -> list[TokenDataset]:
    refuse_repeats(datasets := open_row_datasets(specs), "be validation data")
    return datasets


def read_sources_file(path: Path) -> list[MixtureSource]:
    check_keys(values := read_config(path), ["data"], f"--sources {path}")
    if not (sources := parse_sources(values.get("data", {}), str(path))):
        raise UserError(f"--sources {path} has no [[data.sources]].")
    folder = path.resolve().parent
    return [replace(each, path=os.path.normpath(folder / os.path.expanduser(each.path))) for each in sources]


def resolve_sources(config: PretrainingConfig) -> list[MixtureSource]:
    """Return the sources with --weights and --epochs. Data sets that share a weight divide it by their tokens."""
    sources = [] if config.weighted else list(config.sources)
    sources = read_sources_file(config.sources_file) if config.sources_file else sources
    for part in config.weighted:
        tokens = [len(dataset) * dataset.tokens_per_row for dataset in open_row_datasets(part.specs)]
        shares = (part.share * (own / sum(tokens)) for own in tokens)
        sources += map(MixtureSource, part.specs, shares)
    if config.epochs is not None:
        sources[0] = replace(sources[0], epochs=config.epochs)
    if len(both := [source.path for source in sources if source.weight and source.epochs]) > 1:
        raise UserError(f"data.sources: {both[0]} and {both[1]} have a weight and epochs, and only one may have both.")
    return sources


@dataclass(frozen=True)
class DataMixture:
    """The sources of a run with their opened data sets."""

    sources: list[MixtureSource]
    datasets: list[TokenDataset]

    @property
    def names(self) -> list[str]:
        return [dataset.key for dataset in self.datasets]

    @property
    def sizes(self) -> list[int]:
        return [len(dataset) for dataset in self.datasets]

    @property
    def seq_len(self) -> int:
        return get_max_length(self.datasets)

    def measure_sources(self) -> dict[str, dict[str, Any]]:
        """Return what a checkpoint keeps of each source, to turn its rows into tokens and epochs."""
        names = ("tokens_per_row", "unique_tokens", "most_repeats")
        return {dataset.key: {name: getattr(dataset, name) for name in names} for dataset in self.datasets}

    def describe(self, rows: list[int]) -> list[str]:
        """Say what it means that each source gives so many rows."""
        tokens = [count * dataset.tokens_per_row for count, dataset in zip(rows, self.datasets, strict=True)]
        lines = []
        for source, dataset, own, count in zip(self.sources, self.datasets, tokens, rows, strict=True):
            epochs = count / len(dataset)
            line = f"{source.path}: {own:,.0f} tokens ({own / max(sum(tokens), 1):.1%}), {epochs:.2f} epochs"
            if dataset.most_repeats > 1:
                mean = f", or {own / unique:.2f} of its unique tokens" if (unique := dataset.unique_tokens) else ""
                most = math.ceil(epochs) * dataset.most_repeats
                line += f" of rehydrated rows{mean}. A document is seen up to {most} times."
            lines.append(line)
        return lines

    def count_steps_left(self, training: TrainingConfig, batch_rows: int, done: int, used: list[int]) -> int:
        """Return the steps after `done`, in which each source has given `used` rows."""
        if training.max_steps:
            return training.max_steps - done
        fixed, shares = sum(self._fixed_rows(used)), self._row_shares()
        for source, size, before, share in zip(self.sources, self.sizes, used, shares, strict=True):
            if source.weight and source.epochs:
                return math.ceil((fixed + max(source.epochs * size - before, 0) * sum(shares) / share) / batch_rows)
        if all(source.epochs for source in self.sources):
            return math.ceil(fixed / batch_rows)
        if training.num_train_epochs:
            return math.ceil((training.num_train_epochs * sum(self.sizes) - sum(used)) / batch_rows)
        raise UserError("The run has no length. Give training.max_steps or training.num_train_epochs.")

    def get_rates(self, total_rows: int, used: list[int]) -> list[int]:
        """Return whole numbers in proportion to what each source gives of the `total_rows` that are left."""
        if not any(source.weight or source.epochs for source in self.sources):
            return self.sizes  # pooled: one epoch of the whole is one epoch of each
        if bare := [source.path for source in self.sources if not (source.weight or source.epochs)]:
            raise UserError(f"data.sources: {bare[0]} needs a weight or epochs, as the others have.")
        fixed, shares = self._fixed_rows(used), self._row_shares()
        if not any(fixed) or not any(shares):
            rows = shares if any(shares) else fixed if any(fixed) else [float(size) for size in self.sizes]
        elif (left := total_rows - sum(fixed)) > 0:
            rows = [own + left * share / sum(shares) for own, share in zip(fixed, shares, strict=True)]
        else:
            raise UserError(
                f"data.sources: the epochs alone take {sum(fixed):,.0f} rows, and the run has {total_rows:,} left. "
                "Lower them, or raise training.max_steps."
            )
        return [max(1, round(_RATE_RESOLUTION * count / sum(rows))) for count in rows]

    def _row_shares(self) -> list[float]:
        """Return the weights in rows. They are shares of tokens, and the sources' rows are not equally full."""
        return [(s.weight or 0) / d.tokens_per_row for s, d in zip(self.sources, self.datasets, strict=True)]

    def _fixed_rows(self, used: list[int]) -> list[float]:
        """Return the rows that each source with epochs and no weight still has to give."""
        wanted = (0 if s.weight else (s.epochs or 0) * size for s, size in zip(self.sources, self.sizes, strict=True))
        return [max(rows - before, 0) for rows, before in zip(wanted, used, strict=True)]
