"""A stage whose output is a model, checked against its own config while it is written."""

import copy
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from llm_foundry.shared.models.migration import model_hash
from llm_foundry.shared.models.names import hub_repositories
from llm_foundry.shared.models.source import GENERATION, Model
from llm_foundry.shared.models.tensor_layout import Layout
from llm_foundry.shared.models.tokenizer import pin_tokenizer, plain_backend
from llm_foundry.shared.models.weights import write_weights
from llm_foundry.shared.stages.options import OutputOptions
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import StageJob, find_stored_job
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.files import digest, write_json
from llm_foundry.shared.utils.progress import show_progress

Stream = Iterable[tuple[str, torch.Tensor]]


@dataclass(frozen=True)
class Description:
    """All of a model but its weights."""

    config: Any
    tokenizer: Any | None
    generation: dict[str, Any]
    origin: Model
    """Its settings for images and sound are copied."""

    @classmethod
    def of(cls, model: Model) -> "Description":
        return cls(model.config, model.tokenizer, model.generation, model)


def model_job(
    script: str, settings: dict[str, Any], out: OutputOptions, models: Sequence[Model], tokenizer: Any | None = None
) -> StageJob:
    hashes = [model_hash(model.folder, find_stored_job(out.output)) for model in models]
    inputs = [{"name": f"model {number}", "hash": each} for number, each in enumerate(hashes, 1)]
    reads = [model.folder for model in models]
    if tokenizer is not None:
        parts = [plain_backend(tokenizer), tokenizer.special_tokens_map, tokenizer.chat_template]
        inputs.append({"name": "the tokenizer", "hash": digest(parts)})
        reads.append(Path(tokenizer.name_or_path))
    return StageJob(script, settings, inputs, reads)


def save_model(
    folder: OutputDir, description: Description, tensors: Stream, counts: dict[str, int], bases: Sequence[Model] = ()
) -> dict[str, Any]:
    """Write the model as a stage's files, and return the manifest's entries. `bases` are a merge's inputs."""
    config, layout = copy.deepcopy(description.config), Layout(description.config)
    config.architectures = [type(layout.model).__name__]
    with folder.staging() as staged:
        if description.tokenizer is not None:
            pin_tokenizer(description.tokenizer, config)
            description.tokenizer.save_pretrained(staged)
        if description.generation:
            write_json(staged / GENERATION, description.generation)
        for path in description.origin.folder.glob("*processor_config.json"):
            shutil.copyfile(path, staged / path.name)
        config.dtype = config.get_text_config().dtype = write_weights(staged, _checked(tensors, layout)).dtype
        config.save_pretrained(staged)
    counts = {"parameters": layout.model.num_parameters(), "rows": layout.rows, **counts}
    names = [model.name for model in bases or [description.origin]]
    return {"kind": "model", "counts": counts, "base_models": hub_repositories(names)}


def edited(model: Model, folder: OutputDir, edit: Callable[[str, torch.Tensor], torch.Tensor]) -> Stream:
    weights = model.weights(folder.work / "converted")
    return ((name, edit(name, weights.read(name))) for name in model.layout.shapes)


def _checked(tensors: Stream, layout: Layout) -> Iterator[tuple[str, torch.Tensor]]:
    waiting = dict(layout.shapes)
    with show_progress("tensors", len(waiting)) as report:
        for done, (name, tensor) in enumerate(tensors, 1):
            if (shape := waiting.pop(name, None)) != tuple(tensor.shape):
                raise FoundryError(f"{name} came out as {tuple(tensor.shape)}, where the config needs {shape}.")
            if not tensor.isfinite().all():
                raise UserError(
                    f"{name} came out with NaN or infinite values. An input has them, the weights add up to 0, "
                    f"or {tensor.dtype} is too narrow."
                )
            yield name, tensor
            report(done)
    if waiting:
        raise FoundryError(f"The result lacks {min(waiting)}.")
