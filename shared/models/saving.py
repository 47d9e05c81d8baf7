"""Writing a model as a stage's output, one tensor at a time, each checked against the config."""

import copy
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from llm_foundry.shared.models.loading import GENERATION_CONFIG, SourceModel
from llm_foundry.shared.models.migration import hash_model
from llm_foundry.shared.models.names import list_hub_repos
from llm_foundry.shared.models.new_tokens import write_new_tokens
from llm_foundry.shared.models.tensor_layout import TensorLayout
from llm_foundry.shared.models.tokenizer import pin_tokenizer, serialize_backend
from llm_foundry.shared.models.weights import write_weights
from llm_foundry.shared.stages.decision import find_stored_job
from llm_foundry.shared.stages.fingerprint import StageJob
from llm_foundry.shared.stages.options import OutputOptions
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.files import digest, write_json
from llm_foundry.shared.utils.progress import show_progress

NamedTensors = Iterable[tuple[str, torch.Tensor]]
TensorEdit = Callable[[str, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class ModelMetadata:
    """A model's config, tokenizer and generation config: all but its weights."""

    config: Any
    tokenizer: Any | None
    generation: dict[str, Any]
    origin: SourceModel
    """Its settings for images and sound are copied."""
    new_tokens: Sequence[int] = ()

    @classmethod
    def from_model(cls, model: SourceModel) -> "ModelMetadata":
        return cls(model.config, model.tokenizer, model.generation, model)


def make_model_job(
    settings: dict[str, Any], out: OutputOptions, models: Sequence[SourceModel], tokenizer: Any | None = None
) -> StageJob:
    """Describe a stage that reads models, which enter its fingerprint by their content."""
    hashes = [hash_model(model.folder, find_stored_job(out.output)) for model in models]
    inputs = [{"name": f"model {number}", "hash": each} for number, each in enumerate(hashes, 1)]
    reads = [model.folder for model in models]
    if tokenizer is not None:
        parts = [serialize_backend(tokenizer), tokenizer.special_tokens_map, tokenizer.chat_template]
        inputs.append({"name": "the tokenizer", "hash": digest(parts)})
        reads.append(Path(tokenizer.name_or_path))
    return StageJob(out.script, settings, inputs, reads)


def save_model(
    folder: OutputDir,
    metadata: ModelMetadata,
    tensors: NamedTensors,
    counts: dict[str, int],
    bases: Sequence[SourceModel] = (),
) -> dict[str, Any]:
    """Write the model as a stage's files, and return the manifest's entries. `bases` replace its origin there."""
    config, layout = copy.deepcopy(metadata.config), TensorLayout(metadata.config)
    config.architectures = [type(layout.model).__name__]
    with folder.staging() as staged:
        if metadata.tokenizer is not None:
            pin_tokenizer(metadata.tokenizer, config)
            metadata.tokenizer.save_pretrained(staged)
        if metadata.generation:
            write_json(staged / GENERATION_CONFIG, metadata.generation)
        if metadata.new_tokens:
            write_new_tokens(staged, metadata.new_tokens)
        for path in metadata.origin.folder.glob("*processor_config.json"):
            shutil.copyfile(path, staged / path.name)
        config.dtype = config.get_text_config().dtype = write_weights(staged, _check_tensors(tensors, layout)).dtype
        config.save_pretrained(staged)
    counts = {"parameters": layout.model.num_parameters(), "rows": layout.vocab_size, **counts}
    names = [model.name for model in bases or [metadata.origin]]
    return {"kind": "model", "counts": counts, "base_models": list_hub_repos(names)}


def map_tensors(model: SourceModel, folder: OutputDir, edit: TensorEdit) -> NamedTensors:
    """Yield each of a model's tensors after `edit`."""
    weights = model.open_weights(folder.work / "converted")
    return ((name, edit(name, weights.read(name))) for name in model.layout.shapes)


def _check_tensors(tensors: NamedTensors, layout: TensorLayout) -> Iterator[tuple[str, torch.Tensor]]:
    missing = dict(layout.shapes)
    with show_progress("tensors", len(missing)) as report:
        for done, (name, tensor) in enumerate(tensors, 1):
            if (shape := missing.pop(name, None)) != tuple(tensor.shape):
                raise FoundryError(f"{name} came out as {tuple(tensor.shape)}, where the config needs {shape}.")
            if not tensor.isfinite().all():
                raise UserError(
                    f"{name} came out with NaN or infinite values. An input has them, the weights add up to 0, "
                    f"or {tensor.dtype} is too narrow."
                )
            yield name, tensor
            report(done)
    if missing:
        raise FoundryError(f"The result lacks {min(missing)}.")
