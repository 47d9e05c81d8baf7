"""The model that a run starts from, fitted to its chat template. Opening it reads no weights.

A marker that the template uses and the tokenizer lacks becomes a special token, whose embedding starts at the mean of
the others. A marker is a word such as <|end|>, or a special token of the tokenizer that the template came from. The
tokens that end an answer and a tool call become stop tokens in generation_config.json.
"""

from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from llm_foundry.shared.chats.encoder import ChatEncoder
from llm_foundry.shared.chats.templates import TEMPLATE_NAMES, find_markers, get_template, read_template
from llm_foundry.shared.models.files import WEIGHT_PATTERNS, get_stop_ids, hash_model_files
from llm_foundry.shared.models.migration import identify_model
from llm_foundry.shared.models.tokenizer import get_vocab_size, load_tokenizer, pin_tokenizer, serialize_backend
from llm_foundry.shared.utils.errors import UserError, first_line
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.logs import log

PAD = "<|pad|>"


@dataclass(frozen=True)
class BaseModel:
    """A pretrained model's config and tokenizer, with the means to load and save its weights."""

    name: str
    flag: str
    config: Any
    tokenizer: Any
    chats: ChatEncoder
    is_reward_model: bool
    """A reward model, with one output in place of a language model's head."""
    added_ids: list[int]
    """Of tokens that the model has never seen."""
    own_stop_ids: list[int]
    options: dict[str, Any]
    """For from_pretrained."""

    @classmethod
    def open(
        cls,
        name: str,
        flag: str = "--model",
        *,
        template: str | None = None,
        plain: bool = False,
        is_reward_model: bool = False,
        options: dict[str, Any] | None = None,
    ) -> "BaseModel":
        options = options or {}
        if Path(name, "adapter_config.json").exists():
            raise UserError(f"{flag} {name} is an adapter. Give the model into which it is merged.")
        tokenizer = load_tokenizer(name, flag)
        config = _read_config(name, flag, options, is_reward_model)
        before = set(tokenizer.get_vocab().values())
        if not plain:
            _install_template(tokenizer, template)
        elif is_reward_model:
            tokenizer.chat_template = None  # which tells its users to give it plain text
        chats = _make_chat_encoder(tokenizer)
        if chats.refusal and not plain:
            raise UserError(f"{chats.refusal}. Give --chat-template.")
        if is_reward_model:
            # The score is read at the last token that is no padding, so no text may end in that.
            tokenizer.padding_side = "right"
            if tokenizer.pad_token in (None, tokenizer.eos_token, chats.terminator):
                tokenizer.add_special_tokens({"pad_token": PAD})
                chats = _make_chat_encoder(tokenizer)
        elif tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or chats.terminator
        added = sorted(set(tokenizer.get_vocab().values()) - before)
        stop_ids = get_stop_ids(name, config, tokenizer)
        return cls(name, flag, config, tokenizer, chats, is_reward_model, added, stop_ids, options)

    @property
    def context(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def stop_ids(self) -> list[int]:
        of_template = map(self.tokenizer.convert_tokens_to_ids, self.chats.stop_tokens)
        return list(dict.fromkeys([*of_template, *self.own_stop_ids]))

    @property
    def is_new_to_chat(self) -> bool:
        """Tell whether the embeddings of the template's markers are untrained."""
        return bool(self.added_ids) or len(self.stop_ids) > len(self.own_stop_ids)

    def encoding(self) -> dict[str, str]:
        """Return what a text's ids depend on."""
        return {"tokenizer": digest(self.chats.backend), "chat_template": digest(self.chats.template.source)}

    def identity(self, stored: Any) -> dict[str, Any]:
        """Return what a fingerprint knows it by. `stored`, the output folder's job, may use an earlier name."""
        folder, settings = Path(self.name), stored and stored["settings"]  # its contents have today's name as well
        weights = identify_model(folder, settings, self._with_code) if folder.is_dir() else self.name
        return {"weights": weights} | self.encoding()

    def contents(self, stored: Any) -> dict[str, str]:
        """Return the entry of `StageJob.contents`. An earlier name leaves files out, and the Hub's follows a branch."""
        name = f"{self.flag}:{digest(self.identity(stored))}"
        if Path(self.name).is_dir():
            return {name: digest(hash_model_files(Path(self.name), self._with_code))}
        return {name: Path(cached_file(self.name, "config.json")).parent.name}  # its commit

    @property
    def _with_code(self) -> bool:
        return bool(self.options.get("trust_remote_code"))

    def load(self, dtype: Any) -> Any:
        """Load the weights onto the CPU. A new head of a reward model comes from torch's seed."""
        scorer, speaker = transformers.AutoModelForSequenceClassification, transformers.AutoModelForCausalLM
        kind = scorer if self.is_reward_model else speaker
        options = self.options | {"dtype": dtype} | ({"num_labels": 1} if self.is_reward_model else {})
        verbosity = transformers_logging.get_verbosity()
        transformers_logging.set_verbosity_error()  # its report of a new head looks like a fault
        try:
            model, found = kind.from_pretrained(self.name, output_loading_info=True, **options)
        except Exception as error:  # safetensors has its own class
            raise UserError(f"{self.flag} {self.name} cannot be loaded: {first_line(error)}.") from None
        finally:
            transformers_logging.set_verbosity(verbosity)
        backbone = f"{model.base_model_prefix}." if self.is_reward_model else ""
        missing = [key for key in found["missing_keys"] if key.startswith(backbone) and ".pooler." not in key]
        if missing:
            raise UserError(f"{self.flag} {self.name} lacks {len(missing)} of its weights, such as {min(missing)}.")
        self._fit(model)
        return model

    def _fit(self, model: Any) -> None:
        if model.get_input_embeddings().weight.shape[0] < (size := get_vocab_size(self.tokenizer)):
            model.resize_token_embeddings(size, mean_resizing=False)
        # At the mean, a new token is neither likely nor out of reach. Spare rows that a model came with may be either.
        for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            for tensor in (layer.weight, getattr(layer, "bias", None)) if self.added_ids else ():
                if tensor is not None:
                    tensor.data[self.added_ids] = tensor.data[: self.added_ids[0]].mean(0)
        model.config.get_text_config().pad_token_id = self.tokenizer.pad_token_id
        self._replace_foreign_ids(model.config.get_text_config())
        if not self.is_reward_model:
            if not _is_valid(model.generation_config):  # saving would refuse them, after all the training
                model.generation_config = _drop_contradictions(model.generation_config, self.name)
            model.generation_config.pad_token_id = self.tokenizer.pad_token_id
            self._replace_foreign_ids(model.generation_config)
            model.generation_config.eos_token_id = self.stop_ids

    def _replace_foreign_ids(self, config: Any) -> None:
        """Replace special ids that a config kept from its family, and that are none in this tokenizer."""
        for key in (f"{role}_token_id" for role in ("bos", "eos", "cls", "sep", "mask")):
            number = getattr(config, key, None)
            if isinstance(number, int) and number not in self.tokenizer.added_tokens_decoder:
                setattr(config, key, getattr(self.tokenizer, key))

    def save(self, model: Any, folder: Path, dtype: str | None = None) -> None:
        model.to(getattr(torch, dtype) if dtype else self.config.dtype or torch.float32).save_pretrained(folder)
        pin_tokenizer(self.tokenizer, model.config)
        self.tokenizer.save_pretrained(folder)


def _is_valid(settings: Any) -> bool:
    try:
        settings.validate(strict=True)
    except ValueError:
        return False
    return True


def _drop_contradictions(settings: Any, name: str) -> Any:
    """Drop the generation settings that have no effect beside the others, such as a temperature without sampling."""
    kept, given = transformers.GenerationConfig(), settings.to_diff_dict()
    for key in sorted(given, key=lambda key: key not in ("do_sample", "num_beams")):  # these decide what else counts
        setattr(tried := copy(kept), key, getattr(settings, key))
        if _is_valid(tried):
            kept = tried
        else:
            log.info(f"The generation setting {key} of {name} contradicts its others, and is not kept.")
    return kept


def _read_config(name: str, flag: str, options: dict[str, Any], is_reward_model: bool) -> Any:
    try:
        without_dtype = {key: value for key, value in options.items() if key != "dtype"}
        config = transformers.AutoConfig.from_pretrained(name, **without_dtype)
    except (OSError, ValueError) as error:
        raise UserError(f"{flag} {name} holds no model: {first_line(error)}.") from None
    if Path(name).is_dir() and not any(any(Path(name).glob(pattern)) for pattern in WEIGHT_PATTERNS):
        raise UserError(f"{flag} {name} holds no weights.")
    (architecture, *_) = config.architectures or [""]
    if not is_reward_model and architecture.endswith(("Classification", "MaskedLM")):
        raise UserError(f"{flag} {name} is a {architecture}, which generates no text.")
    return config


def _install_template(tokenizer: Any, wanted: str | None) -> None:
    if wanted is None and get_template(tokenizer):
        return
    if wanted is None:
        log.info("The model has no chat template, so it gets chatml.")
    markers: list[str] = []
    template = read_template(wanted := wanted or "chatml")
    if wanted not in TEMPLATE_NAMES and (path := Path(wanted).expanduser()).is_dir():
        others = load_tokenizer(str(path), "--chat-template").added_tokens_decoder.values()
        markers = [token.content for token in others if token.special and token.content in template]
    tokenizer.chat_template = template
    markers = list(dict.fromkeys(markers + find_markers(template)))
    tokenizer.add_tokens([transformers.AddedToken(marker, special=True, normalized=False) for marker in markers], True)


def _make_chat_encoder(tokenizer: Any) -> ChatEncoder:
    return ChatEncoder.of(tokenizer, serialize_backend(tokenizer), None).probed
