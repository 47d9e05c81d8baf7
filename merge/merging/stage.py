"""The stage behind combine.py.

A chat vector's manifest counts the `new_tokens` of the adapted model, and the `markers` that keep their rows.
"""

import copy
from pathlib import Path
from typing import Any

from llm_foundry.merge.merging.chat_vector import ChatVector
from llm_foundry.merge.merging.compatibility import (
    check_shapes,
    choose_lead,
    compare_configs,
    merge_metadata,
    needs_alignment,
)
from llm_foundry.merge.merging.engine import MergePlan, weigh_equally
from llm_foundry.merge.merging.request import CHAT_VECTOR, MergeRequest, Table, list_model_groups, map_model_names
from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.models.checkpoints import list_checkpoints
from llm_foundry.shared.models.files import download_models
from llm_foundry.shared.models.loading import SourceModel
from llm_foundry.shared.models.saving import make_model_job, save_model
from llm_foundry.shared.stages.output_dir import WORK, OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log


def combine(request: MergeRequest, out: OutputOptions) -> None:
    document = copy.deepcopy(request.document)
    if request.download_only:
        map_model_names(document, lambda name, _: download_models([name]))
        return
    if request.checkpoint:
        steps = _find_last_checkpoints(request.checkpoint, len(document["models"]))
        for entry, step in zip(document["models"], steps, strict=True):
            entry["model"] = str(step)
    document, models = _open_models(document)
    if document["merge_method"] == CHAT_VECTOR:
        _add_chat_vector(document, models, out)
        return
    weigh_equally(document)
    lead = choose_lead(document, models)
    others = [model for model in dict.fromkeys(models.values()) if model is not lead]
    aligned = needs_alignment(document, lead, others)
    for other in others:
        check_shapes(lead, other, aligned)
        compare_configs(lead, other)
    tokenizer = (out.output / WORK / "tokenizer").absolute() if aligned else None
    merge = MergePlan(document, models, lead, tokenizer)
    metadata = merge_metadata(document, lead, others, aligned)

    def work(folder: OutputDir) -> dict[str, Any]:
        log.info(f"Merging {', '.join(model.name for model in models.values())} by {document['merge_method']}")
        log.info(f"The config and the tokenizer are those of {lead.name}")
        if tokenizer and metadata.tokenizer is not None:
            metadata.tokenizer.save_pretrained(tokenizer)
        opened = {model: model.open_weights(folder.work / f"converted-{n}") for n, model in enumerate([lead, *others])}
        tensors = merge.run({key: opened[model] for key, model in models.items()}, request.seed)
        return save_model(folder, metadata, tensors, {"models": len(models)}, list(models.values()))

    job = make_model_job(document | {"seed": request.seed}, out, list(models.values()))
    run_stage(job, out, work)


def check_chat_vector(request: MergeRequest) -> None:
    """Refuse a base that does not fit the instructed model, while the adapted one is still to be trained from it."""
    document = copy.deepcopy(request.document)
    document["models"][0]["model"] = document["base_model"]
    _match_chat_vector(*_open_models(document))


def _match_chat_vector(document: Table, models: dict[str, SourceModel]) -> ChatVector:
    adapted, instruct = (models[entry["model"]] for entry in document["models"])
    return ChatVector(adapted, instruct, models[document["base_model"]])


def _add_chat_vector(document: Table, models: dict[str, SourceModel], out: OutputOptions) -> None:
    vector = _match_chat_vector(document, models)
    job = make_model_job(document, out, list(models.values()))
    run_stage(job, out, lambda folder: vector.write(folder, document["parameters"]["weight"], document.get("dtype")))


def _find_last_checkpoints(root: Path, count: int) -> list[Path]:
    runs = [root] if list_checkpoints(root) else [path for path in sorted(root.glob("*")) if list_checkpoints(path)]
    if runs[1:]:
        raise UserError(f"--checkpoint {root} holds several runs. Name one, such as {runs[0]}.")
    if len(steps := list_checkpoints(runs[0]) if runs else []) < count:
        advice = "A run keeps as many as its training.save_total_limit."
        raise UserError(f"--checkpoint {root} holds {len(steps)} checkpoint(s), not {count}. {advice}")
    return steps[-count:]


def _open_models(document: Table) -> tuple[Table, dict[str, SourceModel]]:
    """Replace names by "model 1" and so on, so that no path enters the fingerprint."""
    by_name: dict[str, SourceModel] = {}
    models: dict[str, SourceModel] = {}

    def number(name: str, earlier: list[str]) -> str:
        if name not in by_name:
            opened = SourceModel.open(name, "The model")
            by_name[name] = next((each for each in by_name.values() if each.folder.samefile(opened.folder)), opened)
        same = (key for key, model in models.items() if model is by_name[name] and key not in earlier)
        models[key := next(same, f"model {len(models) + 1}")] = by_name[name]
        return key

    document = map_model_names(document, number)
    merged = {entry["model"] for group in list_model_groups(document) for entry in group}
    merged |= {owner.get("base_model") for owner in (document, *document.get("slices", ()))}
    if outsiders := sorted(models.keys() - merged):
        raise UserError(
            f"{models[outsiders[0]].name} is the source of tokens, but is none of the merged models. "
            "merge/transplant.py gives a model another tokenizer."
        )
    return document, models
