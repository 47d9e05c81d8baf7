"""Reading a model one tensor at a time, from a folder, a checkpoint, or OWNER/NAME[@REVISION] on the Hub."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig
from transformers.utils import logging as transformers_logging

from llm_foundry.shared.models.checkpoints import RECORD, list_checkpoints, read_record, read_weights
from llm_foundry.shared.models.files import resolve_model_folder
from llm_foundry.shared.models.tensor_layout import TensorLayout, Tensors
from llm_foundry.shared.models.tokenizer import load_tokenizer
from llm_foundry.shared.models.weights import SafetensorsReader, write_weights
from llm_foundry.shared.utils.errors import UserError, first_line
from llm_foundry.shared.utils.files import read_json
from llm_foundry.shared.utils.logs import log

GENERATION_CONFIG = "generation_config.json"
_PICKLES = "pytorch_model*.bin"
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "vocab.txt")


@dataclass(frozen=True, eq=False)
class SourceModel:
    """A stored model whose config is checked and whose weights are not loaded yet."""

    name: str
    folder: Path
    layout: TensorLayout
    _stored: SafetensorsReader

    @classmethod
    def open(cls, name: str, flag: str = "--model") -> "SourceModel":
        """Read the config and the files' headers."""
        folder, where = resolve_model_folder(name, flag), f"{flag} {name}"
        if steps := list_checkpoints(folder):
            raise UserError(f"{where} holds several checkpoints. Name one, such as {steps[-1]}.")
        if (folder / "adapter_config.json").exists():
            raise UserError(f"{where} is an adapter. Give the model into which it is merged.")
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each config class validates in its own way
            raise UserError(f"{where} holds no model that transformers knows: {first_line(error)}.") from None
        if getattr(config, "quantization_config", None):
            raise UserError(f"{where} is quantised. Take its bf16 or float32 release.")
        layout, stored = TensorLayout(config), SafetensorsReader(folder)
        if (folder / RECORD).exists():
            read_record(folder)
        elif not stored.entries and not any(folder.glob(_PICKLES)):
            raise UserError(f"{where} holds no weights.")
        for key, entry in stored.entries.items():
            if (shape := layout.shapes.get(key, entry.shape)) != entry.shape:
                raise UserError(f"{where}: its config gives {key} the shape {shape}, but its file has {entry.shape}.")
        return cls(name, folder, layout, stored)

    @property
    def config(self) -> Any:
        return self.layout.config

    @cached_property
    def tokenizer(self) -> Any | None:
        has_one = any((self.folder / name).exists() for name in _TOKENIZERS)
        return load_tokenizer(str(self.folder), "The model") if has_one else None

    def require_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise UserError(f"{self.name} has no tokenizer, so what its ids mean is unknown. Copy its files there.")
        return self.tokenizer

    @cached_property
    def generation(self) -> dict[str, Any]:
        """The generation config, as a dict, since transformers loads some settings that it refuses to save."""
        if (self.folder / GENERATION_CONFIG).exists():
            return dict(read_json(self.folder / GENERATION_CONFIG))
        can_generate = self.layout.model.can_generate()
        return dict(GenerationConfig.from_model_config(self.config).to_diff_dict()) if can_generate else {}

    @property
    def stop_ids(self) -> list[int]:
        ids = self.generation.get("eos_token_id")
        ids = [*(ids if isinstance(ids, list) else [ids]), getattr(self.tokenizer, "eos_token_id", None)]
        return [each for each in dict.fromkeys(ids) if each is not None]

    def open_weights(self, scratch: Path) -> SafetensorsReader:
        """Open the weights under the layout's names. A model in any other form is first converted into `scratch`."""
        stored, names = self._stored, self._stored.entries.keys()
        if names >= self.layout.shapes.keys():
            tied = {key: stored.read(key) for pair in self.layout.ties.items() if names >= set(pair) for key in pair}
            self._check_unexpected(tied, names - self.layout.shapes.keys())
            return stored
        log.info(f"Converting the weights of {self.name}")
        tensors = read_weights(self.folder) if (self.folder / RECORD).exists() else self._load_state_dict()
        if missing := sorted(self.layout.tensors.keys() - tensors.keys()):
            raise UserError(f"{self.name} lacks {len(missing)} of its weights, such as {missing[0]}.")
        self._check_unexpected(tensors, tensors.keys() - self.layout.tensors.keys())
        expected = {key: tensors[key] for key in self.layout.tensors}
        return write_weights(scratch, self.layout.to_file_format(expected).items())

    def _check_unexpected(self, tensors: Tensors, unexpected: Iterable[str]) -> None:
        """Check the tensors that the layout lacks: tied copies must be equal, and other weights are reported."""
        for copy, original in self.layout.ties.items():
            if {copy, original} <= tensors.keys() and not torch.equal(tensors[copy], tensors[original]):
                advice = "Set tie_word_embeddings to false in its config.json."
                raise UserError(f"{self.name} ties {copy} to {original}, but stores other values for it. {advice}")
        if unused := sorted(key for key in unexpected if key.endswith("weight") and key not in self.layout.ties):
            log.warning(f"{len(unused)} unused weight(s) of {self.name} are left out, such as {unused[0]}.")

    def _load_state_dict(self) -> Tensors:
        transformers_logging.disable_progress_bar()
        dtype = self._stored.dtype if self._stored.entries else "auto"
        try:
            model, report = type(self.layout.model).from_pretrained(self.folder, dtype=dtype, output_loading_info=True)
        except Exception as error:  # torch, pickle and safetensors each have their own
            raise UserError(f"{self.name} cannot be loaded: {first_line(error)}.") from None
        return {key: tensor for key, tensor in model.state_dict().items() if key not in report["missing_keys"]}
