"""The curve of score against length: bits per byte by a token's position in a long document.

Only rows that a single document fills are scored, so every range of positions has the same documents. A model that
uses its context gets better along the curve. Past the length that it was trained on, it gets much worse.
"""

import copy
import json
import math
from dataclasses import dataclass
from itertools import groupby, islice, pairwise
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy
from transformers import AutoConfig
from transformers.utils import logging as transformers_logging

from llm_foundry.distributed.checkpointing.loader import Checkpoint, find_checkpoint
from llm_foundry.distributed.dataloader.batches import MicroBatch
from llm_foundry.distributed.dataloader.mixture import open_validation_datasets
from llm_foundry.distributed.modeling.architecture import load_pretrained_config
from llm_foundry.distributed.modeling.checks import verify_model
from llm_foundry.distributed.modeling.fused_loss import fused_cross_entropy
from llm_foundry.distributed.modeling.objective import Objective, eval_mode
from llm_foundry.distributed.modeling.weights import fetch_weight_files
from llm_foundry.distributed.training.build import build_objective
from llm_foundry.distributed.training.inputs import check_data
from llm_foundry.distributed.training.parallelize import ParallelLayout
from llm_foundry.distributed.training.validation import count_token_bytes, get_short_names
from llm_foundry.distributed.training_config import ParallelConfig, TrainingConfig, require
from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.models.checkpoints import RECORD, list_checkpoints
from llm_foundry.shared.models.files import hash_model_files, resolve_revision
from llm_foundry.shared.models.tokenizer import load_tokenizer
from llm_foundry.shared.stages.decision import decide
from llm_foundry.shared.stages.dry_run import Action
from llm_foundry.shared.stages.fingerprint import StageJob
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.plots import save_figure
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.tokens.dataset import TokenDataset, get_max_length, hash_datasets
from llm_foundry.shared.training.world import World, init_world
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.progress import show_progress
from llm_foundry.shared.utils.seeds import derive_seed, permute

_FIRST_POWER = 4  # the ranges of positions end at 16, 32, 64 and so on


@dataclass(frozen=True)
class _ScoredModel:
    """A model that is known to suit the data."""

    origin: Checkpoint | str
    folder: Path
    config: Any
    token_bytes: NDArray[np.int64]

    @classmethod
    def open(cls, name: str, step: int | None, tokenizer_name: str | None, data: list[TokenDataset]) -> "_ScoredModel":
        origin: Checkpoint | str = (name := resolve_revision(name))
        if step or (Path(name) / RECORD).exists() or list_checkpoints(Path(name)):
            origin = find_checkpoint(Path(name), step)
            name, folder, config = str(origin.folder), origin.folder, AutoConfig.from_pretrained(origin.folder)
        else:
            config, folder = load_pretrained_config(name), Path(next(iter(fetch_weight_files(name)))).parent
        tokenizer, unlimited = load_tokenizer(tokenizer_name or name), copy.deepcopy(config)
        if getattr(text := unlimited.get_text_config(), "rope_parameters", None):  # RoPE runs past its trained length
            text.max_position_embeddings = get_max_length(data)
        masking = check_data(unlimited, tokenizer, data, TrainingConfig())
        require(masking is None, f"{name} is a masked language model, which has no score by position.")
        return cls(origin, folder, config, count_token_bytes(tokenizer))


def write_length_curve(
    names: dict[str, str],
    step: int | None,
    specs: list[str],
    tokenizer: str | None,
    rows: int | None,
    out: OutputOptions,
) -> None:
    """Score the models in `names`, by label, on at most `rows` of each data set. `step` is that of the last."""
    transformers_logging.disable_progress_bar()
    datasets, steps = open_validation_datasets(specs), [*[None] * (len(names) - 1), step]
    models = {
        label: _ScoredModel.open(name, own, tokenizer, datasets)
        for (label, name), own in zip(names.items(), steps, strict=True)
    }
    chosen = dict(zip(get_short_names(datasets), (_select_rows(each, rows) for each in datasets), strict=True))
    settings = {"models": {label: digest(hash_model_files(each.folder)) for label, each in models.items()}}
    reads = [each.folder for each in datasets] + [each.folder for each in models.values()]
    inputs, contents = [each.identity() for each in datasets], hash_datasets(datasets)
    job = StageJob(out.script, settings | {"max_rows": rows}, inputs, reads, contents=contents)
    with init_world(out.dry_run, TrainingConfig.ddp_timeout) as world:
        lines = []
        for label, model in models.items() if not out.dry_run and decide(job, out) is not Action.NOTHING else ():
            lines += [{"model": label} | line for line in _score_model(model, chosen, world)]
        if world.is_main:
            run_stage(job, out, lambda folder: _write(folder, lines))


def _select_rows(dataset: TokenDataset, most: int | None) -> list[NDArray[Any]]:
    """Return a fixed random sample of the rows that one document fills."""
    order = permute(np.arange(len(dataset)), len(dataset), derive_seed("validation")).tolist()
    first_pieces = (dataset.row(index)[0] for index in order)
    rows = list(islice((piece for piece in first_pieces if len(piece) == dataset.seq_len), most))
    advice = "Pack longer documents, or shorter rows."
    require(bool(rows), f"No document of {dataset.folder} fills a row of {dataset.seq_len:,} tokens. {advice}")
    return rows


def _score_model(model: _ScoredModel, sources: dict[str, list[NDArray[Any]]], world: World) -> list[dict[str, Any]]:
    if isinstance(model.origin, Checkpoint):
        model.origin.check(world)
    objective = build_objective(model.config, TrainingConfig(), ParallelLayout(ParallelConfig(), world), model.origin)
    verify_model(objective, world, min(len(rows[0]) for rows in sources.values()), packed_data=False)
    lines = []
    for source, rows in sources.items():
        length, own = len(rows[0]), rows[world.rank :: world.size]
        edges = [1, *(1 << power for power in range(_FIRST_POWER, (length - 1).bit_length())), length]
        losses = torch.zeros(len(edges) - 1, dtype=torch.float64)
        with eval_mode(objective), show_progress(source, len(own), quiet=not world.is_main) as report:
            for number, row in enumerate(own, 1):
                losses += _sum_losses(objective, torch.from_numpy(row.astype(np.int64)), edges, world.device)
                report(number)
        for (first, end), loss in zip(pairwise(edges), world.sum(*losses.tolist()), strict=True):
            size = int(sum(model.token_bytes[row[first:end]].sum() for row in rows))
            scores = {"loss": loss / (end - first) / len(rows), "bits_per_byte": loss / math.log(2) / max(size, 1)}
            lines.append({"source": source, "after": first, "length": end, **scores, "rows": len(rows), "bytes": size})
    return lines


def _sum_losses(objective: Objective, ids: torch.Tensor, edges: list[int], device: torch.device) -> torch.Tensor:
    """Return the summed loss of the tokens between each two edges, from one pass, and without all logits at once."""

    def compute(batch: MicroBatch) -> torch.Tensor:
        targets, ranges = batch.targets[0], [slice(first - 1, end - 1) for first, end in pairwise(edges)]
        if not objective.fused:
            losses = cross_entropy(objective.compute_logits(batch)[0].float(), targets, reduction="none")
            return torch.stack([losses[part].sum() for part in ranges])
        head, hidden = objective.model.get_output_embeddings(), objective.compute_hidden(batch)[0]
        weight, bias, transform = head.weight, head.bias, objective.transform
        return torch.stack([fused_cross_entropy(hidden[own], weight, bias, targets[own], transform) for own in ranges])

    batch = MicroBatch.from_tensors(ids[None], torch.arange(len(ids))[None], ids.roll(-1)[None])
    return cast(torch.Tensor, objective(batch.to(device), compute)).cpu()


def _write(folder: OutputDir, lines: list[dict[str, Any]]) -> dict[str, Any]:
    with folder.create("scores.jsonl") as file:
        file.write("".join(json.dumps(line) + "\n" for line in lines).encode())
    with save_figure(folder, "length.png") as axes:
        for (model, source), group in groupby(lines, lambda line: (line["model"], line["source"])):
            points = {line["length"]: line["bits_per_byte"] for line in group}
            axes.plot(list(points), list(points.values()), marker="o", label=f"{model}: {source}")
            log.info(f"{model}, {source}: {', '.join(f'{bits:.3f} up to {end:,}' for end, bits in points.items())}")
        axes.set_xscale("log", base=2)
        axes.set(xlabel="position in the document, in tokens", ylabel="bits per byte, lower is better")
        axes.legend(frameon=False)
    return {"kind": "length curve", "counts": {"scores": len(lines)}}
