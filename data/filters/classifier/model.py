"""A transformers model for sequence classification, and its inputs."""

import multiprocessing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit, softmax
from transformers import AutoConfig, AutoModelForSequenceClassification
from transformers.utils import logging as transformers_logging

from llm_foundry.data.filters.classifier.options import GOOD, POOL
from llm_foundry.shared.chats.encoder import ChatEncoder
from llm_foundry.shared.inputs.conversations import list_chats
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.models.meta_model import get_position_offset
from llm_foundry.shared.models.names import check_pretrained
from llm_foundry.shared.models.tokenizer import build_backend, load_tokenizer, serialize_backend
from llm_foundry.shared.scheduler.environment import unusable_gpu_error
from llm_foundry.shared.utils.errors import BadChat, FoundryError, UserError, first_line

SCORE_HEAD = {"num_labels": 1, "problem_type": "regression"}
SELECTOR_HEAD = {"id2label": {0: POOL, 1: GOOD}, "label2id": {POOL: 0, GOOD: 1}}
SELECTOR_HEAD |= {"problem_type": "single_label_classification"}
_CHARACTERS_PER_TOKEN = 64  # far more than any text has, so cutting there first changes no token that is kept

Ids = NDArray[np.int32]


def get_worker_device() -> torch.device:
    """Return this worker's GPU. A pool numbers its processes in turn, so each gets another."""
    if not torch.cuda.is_available():
        if complaint := unusable_gpu_error(torch.version.cuda):
            raise FoundryError(complaint)
        return torch.device("cpu")
    number = multiprocessing.current_process().name.rpartition("-")[2]
    return torch.device("cuda", int(number) % torch.cuda.device_count() if number.isdecimal() else 0)


def load_head_config(folder: Path, name: str) -> Any:
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"--model {name} cannot be loaded: {first_line(error)}.") from None


@dataclass(frozen=True)
class Classifier:
    """A sequence classification model with its tokenizer."""

    model: Any
    tokenizer: Any
    max_length: int

    @classmethod
    def load(
        cls, name: str, max_length: int | None, new_head: dict[str, Any] | None, device: torch.device
    ) -> "Classifier":
        check_pretrained(name, "--model")
        transformers_logging.disable_progress_bar()
        transformers_logging.set_verbosity_error()
        tokenizer = load_tokenizer(name)
        head = new_head | {"ignore_mismatched_sizes": True} if new_head else {}
        try:
            model, loaded = AutoModelForSequenceClassification.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False, **head
            )
        except (OSError, ValueError) as error:
            raise UserError(f"--model {name} cannot be loaded: {first_line(error)}.") from None
        if not new_head and loaded["missing_keys"]:
            raise UserError(f"--model {name} has no trained head. train_classifier.py makes one.")
        if new_head:  # a selector reads every text on one line, so that it cannot learn a source's layout
            selects = new_head == SELECTOR_HEAD
            model.config.update({"single_line": selects, "score_label": GOOD if selects else None})
        if model.config.pad_token_id is None:  # a decoder reads its score at the last token that is no padding
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            model.config.pad_token_id = tokenizer.pad_token_id
        positions = getattr(model.config, "max_position_embeddings", None) or 1 << 20
        longest = min(tokenizer.model_max_length, positions - get_position_offset(model))
        if max_length and max_length > longest:
            raise UserError(f"--max-length is {max_length}, and --model {name} takes {longest} tokens at most.")
        # Never in training mode, which is how dropout stays off.
        return cls(model.to(device).eval(), tokenizer, max_length or longest)

    def encode(self, records: Sequence[Record]) -> list[Ids]:
        """Tokenize records, conversations through the chat template if there is one. Typed control tokens stay text."""
        return [np.array(self._tokenize(record) or [self.model.config.pad_token_id], np.int32) for record in records]

    def _tokenize(self, record: Record) -> list[int]:
        most_characters, text = self.max_length * _CHARACTERS_PER_TOKEN, record.text
        if getattr(self.model.config, "single_line", False):
            return list(self._texts.encode(" ".join(record.plain_text().lstrip()[:most_characters].split())).ids)
        chat = record.fields and list_chats(record.fields)[0]  # of a pair, the chosen side
        if chat and self.tokenizer.chat_template:
            try:
                ids = self._chats.encode_whole(chat, most_characters)
            except BadChat as problem:
                raise UserError(f"The chat template of --model refuses record {record.id}: {problem.args[1]}") from None
            return ids[-self.max_length :] if self.tokenizer.truncation_side == "left" else ids[: self.max_length]
        if chat:
            text = "\n\n".join(f"{message['role']}: {message['content']}" for message in chat["messages"])
        return list(self._texts.encode(text[:most_characters]).ids)

    @cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder.of(self.tokenizer, serialize_backend(self.tokenizer), None)

    @cached_property
    def _texts(self) -> Any:
        backend = build_backend(self._chats.text_backend)
        backend.enable_truncation(self.max_length, direction=self.tokenizer.truncation_side)
        return backend

    def forward(self, rows: Sequence[Ids], bf16: bool) -> torch.Tensor:
        ids = torch.full((len(rows), max(map(len, rows))), self.model.config.pad_token_id)
        mask = torch.zeros_like(ids)
        for number, row in enumerate(rows):  # padded on the right, so that positions do not depend on the batch
            ids[number, : len(row)], mask[number, : len(row)] = torch.from_numpy(row), 1
        with torch.autocast(self.model.device.type, torch.bfloat16, enabled=bf16):
            logits = self.model(input_ids=ids.to(self.model.device), attention_mask=mask.to(self.model.device)).logits
        return logits.float()  # type: ignore[no-any-return]

    @torch.inference_mode()
    def predict(self, rows: Sequence[Ids], batch_size: int, bf16: bool = False) -> NDArray[np.float64]:
        """Return each row's outputs: those of a regression as they are, and labels' as probabilities."""
        config = self.model.config
        outputs = np.empty((len(rows), config.num_labels))
        for batch in batch_by_length(rows, batch_size):
            outputs[batch] = self.forward([rows[number] for number in batch], bf16).cpu().numpy()
        if not np.isfinite(outputs).all():
            raise FoundryError("The classifier's output is not finite. In training, lower --learning-rate.")
        if config.num_labels == 1 or config.problem_type == "regression":
            return outputs
        probabilities = expit(outputs) if config.problem_type == "multi_label_classification" else softmax(outputs, 1)
        return np.asarray(probabilities)


def batch_by_length(rows: Sequence[Ids], batch_size: int) -> Iterator[list[int]]:
    """Yield batches of row numbers with little padding. The longest come first, so that memory fails at once."""
    order = sorted(range(len(rows)), key=lambda number: -len(rows[number]))
    return (order[start : start + batch_size] for start in range(0, len(order), batch_size))
