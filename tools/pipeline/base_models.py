"""Checks of the pretrained models that a late step names, before the steps that make its other inputs run."""

from pathlib import Path
from typing import Any

from llm_foundry.distributed.run_config import resolve_config
from llm_foundry.merge.merging.request import CHAT_VECTOR, read_request
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.tools.pipeline.recipe import RecipeStep

_PRETRAINER, _TRANSPLANT, _COMBINE = "distributed/train.py", "merge/transplant.py", "merge/combine.py"


def check_base_model(step: RecipeStep, pending: list[RecipeStep]) -> None:
    if step.script.name == _PRETRAINER:
        _check_model_section(step, pending)
    elif step.script.name == _COMBINE and "LLM_FOUNDRY_VENV" not in step.variables:  # mergekit may be only there
        _check_chat_vector(step, pending)


def _writes(step: RecipeStep, name: str) -> bool:
    return bool(step.output and Path(name).absolute().is_relative_to(step.output))


def _check_chat_vector(step: RecipeStep, pending: list[RecipeStep]) -> None:
    request = read_request(step.script.parser().parse(step.argv))
    if request.document["merge_method"] != CHAT_VECTOR:
        return
    names = request.document["base_model"], request.document["models"][1]["model"]
    if any(_writes(earlier, name) for earlier in pending for name in names):
        return
    from llm_foundry.merge.merging.stage import check_chat_vector

    try:
        check_chat_vector(request)
    except UserError as error:
        raise UserError(f"{step.name}: the chat vector needs the base model of {names[1]}. {error}") from None


def _check_model_section(step: RecipeStep, pending: list[RecipeStep]) -> None:
    """A model that a `pending` step is yet to write is unknown, unless that only gives it another tokenizer."""
    args = step.script.parser().parse(step.argv)
    section = dict(resolve_config(args).model)
    if not (name := section.pop("name_or_path", None)):
        return
    for earlier in reversed(pending):
        if _writes(earlier, name):
            if earlier.script.name != _TRANSPLANT:
                return
            name = earlier.script.parser().parse(earlier.argv).model
            section.pop("vocab_size", None)
    if section and (clash := _find_clash(section, str(name))):
        raise UserError(
            f"{step.name}: [model] of {args.config or '--set'} does not fit {name}: {clash}. "
            "Take a config without [model], such as merge/configs/continued-pretraining.toml."
        )


def _find_clash(section: dict[str, Any], name: str) -> str | None:
    from llm_foundry.distributed.modeling.architecture import build_config_without_tokenizer
    from llm_foundry.shared.models.meta_model import build_empty_model

    configs = [build_config_without_tokenizer(keys | {"name_or_path": name}, 0) for keys in ({}, section)]
    stored, wanted = (build_empty_model(config).state_dict() for config in configs)
    is_same_family = configs[0].model_type == configs[1].model_type  # another may only have other names
    for key, weight in wanted.items():
        if key in stored and weight.shape != stored[key].shape:
            return f"it gives {key} the shape {tuple(weight.shape)}, and the weights have {tuple(stored[key].shape)}"
        if key not in stored and is_same_family:
            return f"it needs {key}, which the weights lack"
    return None
