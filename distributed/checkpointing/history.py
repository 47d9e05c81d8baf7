"""A run's history: the stretches of steps that were trained with the same data and settings.

A model's manifest lists them under `stretches`, each with `first_step`, `last_step`, `batch_rows`, the `training` keys
that affect the weights, and under `data` each source's `input`, `key`, `contents`, `weight` or `epochs`, and the `rows`
taken. Its `mixture` sums each source's `epochs`, `tokens` and `share`, taking every row to be as full as the source's
mean. Rehydrated rows add `most_repeats` and `unique_epochs`.
"""

from collections import Counter
from pathlib import PurePath
from typing import Any

from llm_foundry.distributed.checkpointing.loader import Checkpoint
from llm_foundry.distributed.training_config import BATCH_KEYS, EXCLUDED_FROM_RUN_NAME
from llm_foundry.shared.training.stream import DataStream, get_stream_at

Stretch = dict[str, Any]
POSITION_KEYS = ("rope_parameters", "max_position_embeddings")
"""The keys of a model's config that may differ between phases."""


def get_training_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return those of a run's settings that bear on the weights, apart from its data and its global batch."""
    ignored = (*EXCLUDED_FROM_RUN_NAME, *BATCH_KEYS)
    training = {key: value for key, value in settings["training"].items() if key not in ignored}
    of_model = ("router_aux_loss_coef", *(POSITION_KEYS if "phase" in settings else ()))
    return training | {key: value for key, value in settings["model"].items() if key in of_model}


def make_stretch(first_step: int, batch_rows: int, settings: dict[str, Any]) -> Stretch:
    data = [{"key": key, "weight": weight, "epochs": epochs} for key, weight, epochs in settings["data"]]
    training = get_training_settings(settings)
    return {"first_step": first_step, "batch_rows": batch_rows, "training": training, "data": data}


def read_stretches(checkpoint: Checkpoint) -> list[Stretch]:
    """Return a checkpoint's stretches. Of the first release's, only data, batch, seed and length are all known."""
    if "stretches" in checkpoint.record:
        return list(checkpoint.record["stretches"])
    *earlier, last = checkpoint.streams
    latest = make_stretch(last.first_step, last.batch_rows, checkpoint.record["settings"])
    return [stretch | {"reconstructed": True} for stretch in [*map(_stream_to_stretch, earlier), latest]]


def _stream_to_stretch(stream: DataStream) -> Stretch:
    known = {"training": {"seed": stream.seed}, "data": [{"key": key} for key in stream.names]}
    return {"first_step": stream.first_step, "batch_rows": stream.batch_rows} | known


def summarize_stretches(checkpoint: Checkpoint) -> list[Stretch]:
    """Return the stretches for a manifest: each with its last step, and the rows that it took from each source."""
    stretches, finished = read_stretches(checkpoint), []
    ends = [*(later["first_step"] for later in stretches[1:]), checkpoint.step + 1]
    for stretch, end in zip(stretches, ends, strict=True):
        stream = get_stream_at(checkpoint.streams, first := stretch["first_step"])
        taken = zip(stretch["data"], stream.count_rows_before(first), stream.count_rows_before(end), strict=True)
        data = [source | {"rows": after - before} for source, before, after in taken]
        finished.append({"first_step": first, "last_step": end - 1} | stretch | {"data": data})
    return finished


def summarize_mixture(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """Return what each source gave over the whole run. The first release's checkpoints do not know their tokens."""
    rows: Counter[str] = Counter()
    for stretch in summarize_stretches(checkpoint):
        rows.update({source["key"]: source["rows"] for source in stretch["data"]})
    sizes = {key: size for stream in checkpoint.streams for key, size in zip(stream.names, stream.sizes, strict=True)}
    known = checkpoint.record.get("sources", {})
    tokens = {key: count * known[key]["tokens_per_row"] for key, count in rows.items() if key in known}
    names = _name_sources([checkpoint.record["paths"][key] for key in rows])
    mixture = []
    for name, (key, count) in zip(names, rows.items(), strict=True):
        part = {"name": name, "key": key, "epochs": count / sizes[key]}
        if len(tokens) == len(rows):
            part |= {"tokens": round(tokens[key]), "share": tokens[key] / max(sum(tokens.values()), 1)}
        if key in known and known[key]["most_repeats"] > 1:
            part["most_repeats"] = known[key]["most_repeats"]
            part |= {"unique_epochs": tokens[key] / unique} if (unique := known[key]["unique_tokens"]) else {}
        mixture.append(part)
    return mixture


def _name_sources(paths: list[str]) -> list[str]:
    """Return the ends of the paths: two folders, or as many as tell them apart."""
    parts = [[part for part in PurePath(path).parts if part != ".."] for path in paths]
    length = 2
    while len({tuple(each[-length:]) for each in parts}) < len(set(map(tuple, parts))):
        length += 1
    return ["/".join(each[-length:]) for each in parts]
