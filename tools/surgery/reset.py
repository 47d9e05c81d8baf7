"""Fresh values for some of a model's weights, as the trainer would initialise them."""

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import groupby
from typing import Any

import torch

from llm_foundry.distributed.modeling.weights import iter_initial_weights
from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.models.loading import SourceModel
from llm_foundry.shared.models.meta_model import build_empty_model
from llm_foundry.shared.models.saving import ModelMetadata, make_model_job, save_model
from llm_foundry.shared.models.tensor_layout import TensorLayout
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.seeds import derive_seed

# By class, since a name misleads: post_attention_layernorm feeds the MLP. A hybrid's mixers stand in for attention.
_ATTENTION = ("Attention", "GatedDeltaNet", "MambaLayer", "MambaMixer", "Mamba2Mixer")


@dataclass(frozen=True)
class ResetOptions:
    """Settings of reset_weights.py."""

    model: str
    reset: list[str] | None = None
    keep: list[str] | None = None
    seed: int = 0


def find_attention_weights(model: Any) -> set[str]:
    mixers = [(path, module) for path, module in model.named_modules() if type(module).__name__.endswith(_ATTENTION)]
    return {name for path, module in mixers for name, _ in module.named_parameters(path)}


def reset_weights(options: ResetOptions, out: OutputOptions) -> None:
    model = SourceModel.open(options.model)
    layout = model.layout
    if type(build_empty_model(model.config)) is not type(layout.model):
        raise UserError(f"--model {model.name} is a {type(layout.model).__name__}, and not a plain language model.")
    chosen = _match_weights(layout, options.reset or ["*"], "--reset")
    chosen -= _match_weights(layout, options.keep or ([] if options.reset else ["attention"]), "--keep")
    if not chosen:
        raise UserError("--keep leaves nothing to reset.")
    listed = list(layout.to_file_format({name: tensor for name, tensor in layout.tensors.items() if name in chosen}))

    def tensors(folder: OutputDir) -> Iterator[tuple[str, torch.Tensor]]:
        weights = model.open_weights(folder.work / "converted")
        yield from ((name, weights.read(name)) for name in sorted(layout.shapes.keys() - listed))
        fresh = iter_initial_weights(model.config, derive_seed(options.seed, "reset"), chosen.__contains__)
        # Neighbours together, since a file may hold several of them as one tensor.
        for _, neighbours in groupby(fresh, lambda item: item[0].rsplit(".", 2)[0]):
            for name, tensor in layout.to_file_format(dict(neighbours)).items():
                log.debug(f"Reset {name}")
                yield name, tensor.to(weights.entries[name].dtype)

    def work(folder: OutputDir) -> dict[str, Any]:
        counts = {"reset_tensors": len(listed), "reset_parameters": sum(layout.tensors[n].numel() for n in chosen)}
        return save_model(folder, ModelMetadata.from_model(model), tensors(folder), counts)

    job = make_model_job({"reset": listed, "seed": options.seed}, out, [model])
    run_stage(job, out, work)


def _match_weights(layout: TensorLayout, patterns: list[str], flag: str) -> set[str]:
    """Return the weights that the patterns name. A tied weight answers to both of its names."""
    names = [name for name, _ in layout.model.named_parameters(remove_duplicate=False)]
    found: set[str] = set()
    for pattern in patterns:
        if pattern == "attention":
            matches = find_attention_weights(layout.model)
        else:
            matches = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            raise UserError(f"{flag} '{pattern}' matches no weight. They have names such as {names[len(names) // 2]}.")
        found |= {layout.ties.get(name, name) for name in matches}
    return found
