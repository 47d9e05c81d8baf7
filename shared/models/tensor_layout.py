"""Which tensors a config's model has, and under which names its files hold them."""

import copy
from functools import cached_property
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from llm_foundry.shared.models.meta_model import is_masked_lm
from llm_foundry.shared.utils.errors import UserError, first_line

Tensors = dict[str, torch.Tensor]


class TensorLayout:
    """The names, shapes and ties of a model's tensors, from a copy of it on the meta device."""

    def __init__(self, config: Any) -> None:
        self.config = config
        kind = _get_model_class(config)
        try:
            with torch.device("meta"):
                self.model = kind(copy.deepcopy(config))
        except (ValueError, TypeError, AssertionError, KeyError, RuntimeError) as error:
            raise UserError(f"The config describes no {kind.__name__}: {first_line(error)}.") from None
        self.ties: dict[str, str] = dict(self.model.all_tied_weights_keys)
        """From each name that files leave out to the one that they hold."""
        self.tensors: Tensors = {name: each for name, each in self.model.state_dict().items() if name not in self.ties}
        """Without values, and under the model's own names."""
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self.to_file_format(self.tensors).items()}

    def to_file_format(self, tensors: Tensors) -> Tensors:
        """Name and cut the model's tensors as save_pretrained does. Files hold each expert's matrices apart."""
        return dict(revert_weight_conversion(self.model, tensors))

    @property
    def vocab_size(self) -> int:
        return int(self.config.get_text_config().vocab_size)

    @cached_property
    def embedding(self) -> str:
        return self._get_stored_name(self.model.get_input_embeddings().weight)

    @cached_property
    def head(self) -> str:
        """The output embedding's name, which is the input's if the two are tied or the model has no head."""
        layer = self.model.get_output_embeddings()
        return self.embedding if layer is None else self._get_stored_name(layer.weight)

    @cached_property
    def vocab_tensors(self) -> list[str]:
        """The tensors with a row for each token: all that grow with the vocabulary, so also a head's bias."""
        larger = TensorLayout(resize_config(self.config, self.vocab_size + 1)).shapes
        return [name for name, shape in self.shapes.items() if shape[:1] != larger[name][:1]]

    def to_stored_name(self, name: str) -> str:
        """Return the files' name for one of the model's tensors that they hold in one piece."""
        name = self.ties.get(name, name)
        (stored,) = self.to_file_format({name: self.tensors[name]})
        return stored

    def _get_stored_name(self, weight: torch.Tensor) -> str:
        return self.to_stored_name(next(name for name, each in self.model.named_parameters() if each is weight))


def resize_config(config: Any, rows: int) -> Any:
    config = copy.deepcopy(config)
    config.get_text_config().vocab_size = rows
    return config


def _get_model_class(config: Any) -> Any:
    """Return the class that the config names. A checkpoint's names none, so take the one that the trainer builds."""
    if config.architectures and hasattr(transformers, config.architectures[0]):
        return getattr(transformers, config.architectures[0])
    if is_masked_lm(config):
        return transformers.MODEL_FOR_MASKED_LM_MAPPING[type(config)]
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    raise UserError(f"transformers has no language model of type {config.model_type}.")
