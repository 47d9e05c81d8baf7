"""Checks that a trainer's [model] fits the pretrained model that it names, before the steps that make its data run."""

from pathlib import Path
from typing import Any

from llm_foundry.distributed.run_config import resolve_config
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.tools.pipeline.recipe import RecipeStep

_PRETRAINER, _TRANSPLANT = "distributed/train.py", "merge/transplant.py"


def check_base_model(step: RecipeStep, pending: list[RecipeStep]) -> None:
    """A model that a `pending` step is yet to write is unknown, unless that only gives it another tokenizer."""
    if step.script.name != _PRETRAINER:
        return
    args = step.script.parser().parse(step.argv)
    section = dict(resolve_config(args).model)
    if not (name := section.pop("name_or_path", None)):
        return
    for earlier in reversed(pending):
        if earlier.output and Path(name).absolute().is_relative_to(earlier.output):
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
