"""Weight initialisation and loading of pretrained weights, a tensor at a time so that no process holds them all.

There is one exception, which the log reports: outside the fast path, each rank loads a model whole once if transformers
must convert its stored weights.
"""

import json
from collections.abc import Callable, Container, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import cached_file

from llm_foundry.distributed.parallel.shards import get_local_shard, to_local
from llm_foundry.shared.models.meta_model import build_empty_model, named_persistent_tensors
from llm_foundry.shared.models.new_tokens import NEW_TOKENS, read_new_tokens
from llm_foundry.shared.utils.errors import UserError, first_line
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.requirements import require_attributes
from llm_foundry.shared.utils.seeds import derive_seed

Tensors = Iterator[tuple[str, torch.Tensor]]

# Parts of names in published files, and in transformers' models.
_RENAMED = (
    *(("Norm.gamma", "Norm.weight"), ("Norm.beta", "Norm.bias")),
    ("model.language_model.", "model."),  # Qwen3.5
    (".block_sparse_moe.", ".mlp."),  # Mixtral
    ("moe.input_linear.weight", "moe.experts.gate_up_proj"),  # Granite
    ("moe.output_linear.weight", "moe.experts.down_proj"),
    ("moe.router.layer.", "moe.router."),
)
_EXPERT_MATRICES = {"gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")), "down_proj": (("down_proj",), ("w2",))}


def iter_initial_weights(config: Any, seed: int, wanted: Callable[[str], bool] = lambda name: True) -> Tensors:
    """Yield parameters and buffers as the model's own initialisation makes them, from (seed, name) alone.

    In a model that is otherwise on the meta device, one module at a time gets real tensors. Then the
    initialisation of that module runs, and that of each module around it, since some rescale their children.
    """
    require_attributes(model := build_empty_model(config), "_init_weights")
    names = {name for name, _ in chain(model.named_parameters(), model.named_buffers()) if wanted(name)}
    for path, module in model.named_modules():
        own: dict[str, Any] = dict(chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False)))
        keys = {key: name for key in own if (name := f"{path}.{key}".lstrip(".")) in names}
        if not keys:
            continue
        for key, tensor in own.items():
            real = torch.full(tensor.shape, torch.nan if tensor.is_floating_point() else 0, dtype=tensor.dtype)
            setattr(module, key, nn.Parameter(real, False) if isinstance(tensor, nn.Parameter) else real)
        _initialise(model, path, seed)
        for key, name in keys.items():
            if (value := getattr(module, key).detach()).isnan().any():
                value = getattr(_construct_partially(config, seed, value.shape).get_submodule(path), key).detach()
            yield name, value
        for key, tensor in own.items():
            setattr(module, key, tensor)


def _initialise(model: Any, path: str, seed: int) -> None:
    lineage, owner = [(model, model)], model
    for step in filter(None, path.split(".")):
        module = lineage[-1][1].get_submodule(step)
        owner = module if isinstance(module, PreTrainedModel) else owner
        lineage.append((owner, module))
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "weights", path))
        for owner, module in reversed(lineage):
            owner._init_weights(module)


def _construct_partially(config: Any, seed: int, shape: torch.Size) -> Any:
    """Build the model with real parameters of one shape only, for those that only a constructor sets."""

    def discard(_: nn.Module, __: str, weight: nn.Parameter) -> Any:
        return None if weight.is_meta or weight.shape == shape else nn.Parameter(weight.to("meta"))

    with torch.random.fork_rng(devices=[]), nn.modules.module.register_module_parameter_registration_hook(discard):
        torch.default_generator.manual_seed(derive_seed(seed, "constructors"))
        return build_empty_model(config, "cpu")


def find_optional_file(name_or_path: str | Path, filename: str) -> Path | None:
    """Return a file of a model's folder or Hub repository, or None if it has none."""
    if Path(name_or_path).is_dir():
        return path if (path := Path(name_or_path, filename)).is_file() else None
    try:
        return Path(hf_hub_download(str(name_or_path), filename))
    except EntryNotFoundError:
        return None


def fetch_new_tokens(name_or_path: str | None) -> list[int]:
    """Return the ids of a pretrained model's new tokens, if it has any."""
    path = find_optional_file(name_or_path, NEW_TOKENS) if name_or_path else None
    return read_new_tokens(path.parent) if path else []


def fetch_weight_files(name_or_path: str) -> list[str]:
    """Return a pretrained model's safetensors files, downloading those that are not here."""
    try:
        names = ["model.safetensors"]
        if index := find_optional_file(name_or_path, "model.safetensors.index.json"):
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if None not in (files := [cached_file(name_or_path, name) for name in names]):
            return files
    except OSError as error:
        raise UserError(f"model.name_or_path {name_or_path} has no safetensors weights: {first_line(error)}.") from None
    raise UserError(f"model.name_or_path {name_or_path} has no safetensors weights.")


def iter_pretrained_weights(config: Any, name_or_path: str) -> Tensors:
    """Yield a pretrained model's stored tensors."""
    model = build_empty_model(config)
    places = {}
    for path in fetch_weight_files(name_or_path):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                places[key] = places[f"{model.base_model_prefix}.{key}"] = (path, key)
                places |= {key.replace(stored, own): (path, key) for stored, own in _RENAMED}
    pieces = {name: _find_stored_parts(name, tensor, places) for name, tensor in model.state_dict().items()}
    if all(pieces[name] for name in named_persistent_tensors(model)):
        used = {places[piece] for own in pieces.values() for piece in own}
        if unused := sorted(key for _, key in set(places.values()) - used if key.endswith("weight")):
            log.warning(f"[model] has no place for {len(unused)} weight(s) of {name_or_path}, such as {unused[0]}.")
        for name, like in named_persistent_tensors(model).items():
            parts = [_read(*places[piece]) for piece in pieces[name]]
            yield name, parts[0] if name in places else torch.cat(parts).unflatten(0, (len(like), -1))
        return
    log.warning(f"transformers must convert the weights of {name_or_path}, so each rank loads all of them once.")
    whole, report = type(model).from_pretrained(name_or_path, config=model.config, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"model.name_or_path {name_or_path} lacks weights that [model] needs: {missing[0]}.")
    yield from named_persistent_tensors(whole).items()


def _find_stored_parts(name: str, like: torch.Tensor, stored: Container[str]) -> list[str]:
    """Return the stored tensors that make up a weight, or none. Files hold each expert's matrices apart."""
    if name in stored:
        return [name]
    owner, _, stack = name.rpartition(".")
    for parts in _EXPERT_MATRICES.get(stack, ()):
        pieces = [f"{owner}.{expert}.{part}.weight" for expert in range(len(like)) for part in parts]
        if all(piece in stored for piece in pieces):
            return pieces
    return []


def _read(path: str, key: str) -> torch.Tensor:
    with safe_open(path, "pt") as file:  # opened anew, so that what was read leaves memory
        tensor: torch.Tensor = file.get_tensor(key)
    return tensor


@torch.no_grad()
def copy_weights(model: nn.Module, tensors: Tensors) -> None:
    targets = dict(chain(model.named_parameters(), model.named_buffers()))
    for name, value in tensors:
        if value.shape != (target := targets[name]).shape:
            wanted, found = tuple(target.shape), tuple(value.shape)
            raise UserError(f"[model] gives {name} the shape {wanted}, but its weights have {found}.")
        to_local(target).copy_(get_local_shard(value, target))
