"""Reading and writing a folder of safetensors shards."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from llm_foundry.shared.utils.errors import UserError, first_line
from llm_foundry.shared.utils.files import read_json, write_json

WEIGHTS_NAME, INDEX_NAME = "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's entry in a safetensors header."""

    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype


class SafetensorsReader:
    """A folder's tensors by name. Opening it reads only the files' headers."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.entries = folder, dict[str, TensorInfo]()
        for path in _list_shards(folder):
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (it is no dict)
                        shape = tuple((part := file.get_slice(name)).get_shape())
                        dtype = (part[:0] if shape else file.get_tensor(name)).dtype
                        self.entries[name] = TensorInfo(path, shape, dtype)
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} is missing or damaged ({first_line(error)}). Fetch it again.") from None

    def read(self, name: str) -> torch.Tensor:
        with safe_open(self.entries[name].file, "pt") as file:  # opened anew, so that what was read leaves memory
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor

    @property
    def dtype(self) -> torch.dtype:
        """The largest tensor's dtype. A config may name another, and a few small tensors may be wider."""
        return max(self.entries.values(), key=lambda entry: torch.Size(entry.shape).numel()).dtype


def _list_shards(folder: Path) -> list[Path]:
    if (folder / WEIGHTS_NAME).exists():
        return [folder / WEIGHTS_NAME]
    if not (folder / INDEX_NAME).exists():
        return []
    try:
        return [folder / name for name in sorted(set(read_json(folder / INDEX_NAME)["weight_map"].values()))]
    except (KeyError, TypeError, AttributeError):
        raise UserError(f"{folder / INDEX_NAME} lists no shards. Fetch it again.") from None


def write_weights(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]]) -> SafetensorsReader:
    """Write shards and their index, with one shard in memory at a time."""
    folder.mkdir(exist_ok=True)
    shards: list[list[str]] = []
    held: dict[str, torch.Tensor] = {}
    held_bytes = total_bytes = 0

    def flush() -> None:
        save_file(held, folder / f"shard-{len(shards)}", metadata={"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and held_bytes + tensor.nbytes > SHARD_BYTES:
            flush()
            held_bytes = 0
        held[name] = tensor.clone(memory_format=torch.contiguous_format)  # experts may be views of one stack
        held_bytes, total_bytes = held_bytes + tensor.nbytes, total_bytes + tensor.nbytes
    flush()
    places: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else WEIGHTS_NAME
        (folder / f"shard-{number}").rename(folder / file)
        places |= dict.fromkeys(names, file)
    if shards[1:]:
        write_json(folder / INDEX_NAME, {"metadata": {"total_size": total_bytes}, "weight_map": places})
    return SafetensorsReader(folder)
