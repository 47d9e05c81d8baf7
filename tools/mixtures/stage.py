"""The stage that weighs packed data sets, and the files that it writes."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from llm_foundry.distributed.dataloader.mixture import open_row_datasets
from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.stages.fingerprint import StageJob
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.stages.versions import read_versioned
from llm_foundry.shared.tokens.dataset import hash_datasets
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.formatting import format_table, shorten_paths, strip_controls
from llm_foundry.shared.utils.logs import log
from llm_foundry.tools.mixtures.caps import apply_caps, compute_caps, sample_weights
from llm_foundry.tools.mixtures.fitting import MixtureFit, TargetFit, check_proxies, fit_mixture
from llm_foundry.tools.mixtures.proxies import ProxyScores, read_proxies

FORMAT_VERSION = 1
SOURCES, RECORD = "sources.toml", "mixture.json"


@dataclass(frozen=True)
class WeighingOptions:
    """Settings of mixture.py."""

    tokens: int
    max_epochs: float
    method: str
    seed: int = 0
    models: list[Path] | None = None
    scores: list[Path] | None = None
    targets: list[tuple[str, float]] | None = None


@dataclass(frozen=True)
class WeighedSource:
    """A data set with its weight."""

    name: str
    path: str
    """From the stage's folder, so that the two can move together."""
    tokens: int
    """Without the repeats of rehydration."""
    weight: float
    epochs: float


@dataclass(frozen=True)
class WeighedMixture:
    """The content of mixture.json."""

    tokens: int
    max_epochs: float
    sources: list[WeighedSource]
    fit: MixtureFit | None

    @classmethod
    def read(cls, folder: Path) -> "WeighedMixture":
        stored = read_versioned(folder / RECORD, FORMAT_VERSION)
        if fit := stored["fit"]:
            fit = MixtureFit(fit["proxies"], [TargetFit(**each) for each in fit["targets"]], TargetFit(**fit["mean"]))
        return cls(stored["tokens"], stored["max_epochs"], [WeighedSource(**each) for each in stored["sources"]], fit)

    def format_toml(self, notes: Sequence[str], folder: Path = Path()) -> str:
        """Return `[[data.sources]]`, with paths that start at `folder`."""
        head = [f"For a run of {self.tokens:,} tokens, with at most {self.max_epochs:g} epochs of a source."]
        head += [self.fit.describe()] if self.fit else []
        head += [f"{each.name} has the weight 0, and is left out." for each in self.sources if not each.weight]
        lines = [f"# {strip_controls(line)}" for line in (*head, *notes)]
        for each in (each for each in self.sources if each.weight):
            path = json.dumps(os.path.normpath(folder / each.path), ensure_ascii=False)
            lines += ["", "[[data.sources]]", f"path = {path}", f"weight = {each.weight} # {each.epochs:.3g} epochs"]
        return "\n".join([*lines, ""])

    def describe(self) -> str:
        rows = [[strip_controls(each.name), each.tokens, each.weight, each.epochs] for each in self.sources]
        table = format_table([["source", "tokens", "weight", "epochs"], *rows])
        return f"{table}\n{self.fit.describe()}" if self.fit else table


def weigh_sources(inputs: list[str], out: OutputOptions, options: WeighingOptions) -> None:
    datasets, method, targets = open_row_datasets(inputs), options.method, dict(options.targets or ())
    if sliced := [spec for spec, dataset in zip(inputs, datasets, strict=True) if not dataset.portion.whole]:
        raise UserError(f"--input {sliced[0]} is a part of a data set. Make it a whole one with subset.py.")
    sizes = np.array([round(dataset.unique_tokens or 0) for dataset in datasets], float)
    if not sizes.all():
        raise UserError(f"{inputs[sizes.argmin()]} is a subset of rehydrated rows, so its epochs are not known.")
    caps = compute_caps(sizes, options.tokens, options.max_epochs)
    settings: dict[str, Any] = {"method": method, "tokens": options.tokens, "max_epochs": options.max_epochs}
    settings |= {"seed": options.seed} if method == "random" else {}
    identities, proxies = [dataset.identity() for dataset in datasets], list[ProxyScores]()
    if method == "fit":
        proxies, targets = read_proxies(options.models or (), options.scores or (), datasets, targets)
        check_proxies(proxies, len(datasets))
        settings["targets"] = targets
        identities.append({"name": "the proxies", "hash": digest(list(map(asdict, proxies)))})
    folders = [dataset.folder for dataset in datasets]
    reads = [*folders, *(options.models or ()), *(options.scores or ())]

    def work(folder: OutputDir) -> dict[str, Any]:
        fit = None
        if method == "fit":
            weights, fit = fit_mixture(proxies, targets, caps)
        elif method == "random":
            weights = sample_weights(caps, options.seed)
        else:
            shares = [len(each) * each.tokens_per_row if method == "proportional" else 1.0 for each in datasets]
            weights = apply_caps(np.array(shares), caps)
        paths = [os.path.relpath(each.resolve(), folder.root.resolve()) for each in folders]
        rounded, epochs = [float(f"{weight:.6g}") for weight in weights], (weights * options.tokens / sizes).tolist()
        sources = list(map(WeighedSource, shorten_paths(folders), paths, map(int, sizes), rounded, epochs))
        mixture = WeighedMixture(options.tokens, options.max_epochs, sources, fit)
        folder.write_text(SOURCES, mixture.format_toml(["For train.py --sources. The paths start at this file."]))
        folder.write_text(RECORD, json.dumps({"format_version": FORMAT_VERSION} | asdict(mixture), indent=2))
        (log.warning if fit and not fit.is_trusted else log.info)(mixture.describe())
        counts = {"sources": len(sources)}
        counts |= {"proxies": len(proxies), "left_out": len(options.models or ()) - len(proxies)} if fit else {}
        return {"kind": "mixture", "counts": counts}

    run_stage(StageJob(out.script, settings, identities, reads, contents=hash_datasets(datasets)), out, work)
