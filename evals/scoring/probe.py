"""The fine-tuning probe: a model is trained as a classifier once for each seed, and scored on held-out rows.

All weights train, with AdamW, a linear warmup and decay, and the model's own dropout. The last step's model is scored,
so the held-out rows choose nothing.

The weight decay is 0.01, gradients are clipped to a norm of 1, and the warmup is a tenth of the steps. The weights are
float32, and compute in bfloat16 under --dtype bfloat16, or under auto on a GPU that has it.
"""

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, get_linear_schedule_with_warmup
from transformers.utils import logging as transformers_logging

from llm_foundry.evals.benchmarks.catalogue import Benchmark
from llm_foundry.evals.benchmarks.labelled import LabelledData, LabelledExample, get_majority_share, read_labelled
from llm_foundry.evals.results.statistics import MACRO_F1, build_probe_statistic
from llm_foundry.evals.scoring.pretrained import (
    NAN_MESSAGE,
    build_text_tokenizer,
    get_context_length,
    load_pretrained,
    open_tokenizer,
)
from llm_foundry.evals.scoring.settings import EvalSettings
from llm_foundry.shared.models.device import choose_device
from llm_foundry.shared.models.tokenizer import get_bos_eos_ids, hash_vocabulary
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.progress import show_progress
from llm_foundry.shared.utils.requirements import library_versions
from llm_foundry.shared.utils.seeds import derive_seed

Item = dict[str, Any]
_EPOCHS, _MIN_STEPS = 3, 200  # three epochs of a small file would end before the new head has learnt
_MAX_LENGTH, _WARMUP, _WEIGHT_DECAY = 512, 0.1, 0.01
_CHARACTERS_PER_TOKEN = 32  # more than any text has, so cutting there first changes no token that is kept


class _Probe:
    """A model's folder with a file's examples as its tokens."""

    def __init__(self, folder: Path, data: LabelledData, settings: EvalSettings) -> None:
        self.folder, self.data, self.settings = folder, data, settings
        self.tokenizer = open_tokenizer(folder, settings)
        has_bf16 = choose_device() == "cuda" and torch.cuda.get_device_capability()[0] >= 8
        self.bf16 = settings.dtype == "bfloat16" or (settings.dtype == "auto" and has_bf16)
        context = get_context_length(self.load(), settings.max_length)
        self.max_length = settings.max_length or min(context, _MAX_LENGTH)
        texts, self.prefix, _ = build_text_tokenizer(self.tokenizer, settings.add_bos)
        if self.max_length < texts.num_special_tokens_to_add(len(data.columns) > 1) + len(data.columns):
            raise UserError(f"--max-length {self.max_length} leaves no room beside the special tokens.")
        texts.enable_truncation(self.max_length)
        self.counts = {"requests": len(data.train + data.test), "prompts_cut": 0, "unknown": 0}
        self.train, self.test = ([self._encode(texts, each) for each in own] for own in (data.train, data.test))
        self.steps_per_epoch = math.ceil(len(self.train) / settings.probe_batch_size)
        self.epochs = settings.probe_epochs or max(_EPOCHS, math.ceil(_MIN_STEPS / self.steps_per_epoch))

    def _encode(self, texts: Tokenizer, example: LabelledExample) -> torch.Tensor:
        """Return (tokens, 2): each token's id, and which text it belongs to."""
        kept = tuple(text[: self.max_length * _CHARACTERS_PER_TOKEN] for text in example.texts)
        encoding = texts.encode(kept[0], kept[1] if kept[1:] else None)
        self.counts["prompts_cut"] += bool(encoding.overflowing) or kept != example.texts
        words = (id for id, special in zip(encoding.ids, encoding.special_tokens_mask, strict=True) if not special)
        self.counts["unknown"] += self.tokenizer.unk_token_id in words
        return torch.tensor([encoding.ids, encoding.type_ids], dtype=torch.int32).T

    def load(self) -> Any:
        def may_be_new(model: Any, name: str) -> bool:
            return not name.startswith(f"{model.base_model_prefix}.") or ".pooler." in name

        head = {"num_labels": len(self.data.labels), "ignore_mismatched_sizes": True, "dtype": torch.float32}
        verbosity = transformers_logging.get_verbosity()
        transformers_logging.set_verbosity_error()  # it would list the new head's weights for each seed
        try:
            model = load_pretrained(AutoModelForSequenceClassification, self.folder, self.settings, may_be_new, **head)
        finally:
            transformers_logging.set_verbosity(verbosity)
        if (config := model.config.get_text_config()).pad_token_id is None:  # a decoder's head looks for it
            config.pad_token_id = self.tokenizer.pad_token_id or get_bos_eos_ids(self.tokenizer)[1] or 0
        return model

    def compute_logits(self, model: Any, rows: list[torch.Tensor]) -> torch.Tensor:
        ids, types = pad_sequence(rows, batch_first=True, padding_value=-1).to(model.device, torch.long).unbind(-1)
        is_real = ids >= 0
        inputs = {"input_ids": ids.where(is_real, model.config.get_text_config().pad_token_id)}
        if getattr(model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = types * is_real
        with torch.autocast(model.device.type, torch.bfloat16, enabled=self.bf16):
            logits: torch.Tensor = model(**inputs, attention_mask=is_real.long()).logits.float()
        if not logits.isfinite().all():  # argmax would take the first label
            raise FoundryError(f"{NAN_MESSAGE} Or else --probe-learning-rate is too high.")
        return logits

    def fine_tune(self, number: int) -> Any:
        """Return a trained classifier. Its seed decides the new head, the dropout and the order of the rows."""
        torch.manual_seed(seed := derive_seed(self.settings.seed, "probe", number))
        model, order = self.load().train(), torch.Generator().manual_seed(seed)
        numbers = {label: place for place, label in enumerate(self.data.labels)}
        targets = torch.tensor([numbers[example.label] for example in self.data.train])
        matrices, vectors = ([w for w in model.parameters() if (w.ndim > 1) == wanted] for wanted in (True, False))
        groups = [{"params": matrices, "weight_decay": _WEIGHT_DECAY}, {"params": vectors, "weight_decay": 0.0}]
        optimizer = torch.optim.AdamW(groups, lr=self.settings.probe_learning_rate, fused=True)
        steps = self.epochs * self.steps_per_epoch
        schedule = get_linear_schedule_with_warmup(optimizer, int(_WARMUP * steps), steps)
        epochs = (torch.randperm(len(targets), generator=order) for _ in range(self.epochs))
        batches = (batch for epoch in epochs for batch in epoch.split(self.settings.probe_batch_size))
        with show_progress(f"Seed {number + 1} of {self.settings.probe_seeds}", steps) as report:
            for step, batch in enumerate(batches, 1):
                logits = self.compute_logits(model, [self.train[row] for row in batch.tolist()])
                torch.nn.functional.cross_entropy(logits, targets[batch].to(logits.device)).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
                report(step)
        return model.eval()

    @torch.no_grad()
    def predict(self, model: Any) -> list[int]:
        size = self.settings.probe_batch_size
        batches = (self.test[start : start + size] for start in range(0, len(self.test), size))
        return [label for batch in batches for label in self.compute_logits(model, batch).argmax(-1).tolist()]

    def describe(self) -> dict[str, Any]:
        """Return what the settings came to."""
        settings = self.settings
        training = {"seeds": settings.probe_seeds, "epochs": self.epochs, "learning_rate": settings.probe_learning_rate}
        used: dict[str, Any] = {"probe": training, "dtype": "bfloat16" if self.bf16 else "float32"}
        used |= {"add_bos": bool(self.prefix), "batch_size": settings.probe_batch_size, "chat_template": None}
        return used | {
            "max_length": self.max_length,
            "think_end_token": None,
            "tokenizer": hash_vocabulary(self.tokenizer),
        }


def run_probe(
    folder: Path, benchmark: Benchmark, settings: EvalSettings, encoding: str
) -> tuple[dict[str, Any], list[Item]]:
    """Return a result and its items, in the form of the harness's tasks."""
    assert benchmark.data
    started, name, data = time.monotonic(), benchmark.name, read_labelled(benchmark.data, encoding)
    chance = get_majority_share(data.test)
    if settings.limit:  # a fixed sample, since a file may be sorted by its labels
        data = replace(data, test=sorted(data.test, key=lambda example: digest(example.texts))[: settings.limit])
    probe = _Probe(folder, data, settings)
    predictions = [probe.predict(probe.fine_tune(number)) for number in range(settings.probe_seeds)]
    torch.cuda.empty_cache()  # vLLM may be next, and it measures the free memory
    if constant := sum(len(set(own)) == 1 for own in predictions):
        log.warning(
            f"{name}: with {constant} of {len(predictions)} seeds, every row got the same label. A small model may "
            "need a higher --probe-learning-rate, and a large one a lower."
        )
    items = [_make_item(name, data, row, own) for row, own in enumerate(np.transpose(predictions).tolist())]
    metrics = {}
    for metric in ("acc", MACRO_F1):
        statistic = build_probe_statistic(items, metric)
        metrics[metric] = {"value": statistic.value(), "stderr": statistic.stderr(), "higher_is_better": True}
        metrics[metric]["seeds"] = statistic.by_seed.tolist()
    task = {"metrics": metrics, "members": [name], "items": len(items), "shots": 0, "version": "1"}
    task |= {"data": digest([item["hash"] for item in items])[:8], "guessing": chance}
    result: Item = {"tasks": {name: task}, "shown": [name], "counts": probe.counts, "used": probe.describe()}
    result |= {"probe": {"labels": data.labels, "train": len(data.train), "left_out": data.left_out}}
    result |= {"language": data.language, "generation": {}, "versions": library_versions()}
    return result | {"seconds": round(time.monotonic() - started, 2)}, items


def _make_item(task: str, data: LabelledData, row: int, predictions: list[int]) -> Item:
    example = data.test[row]
    label = data.labels.index(example.label)
    item = {"task": task, "id": row, "hash": digest([example.texts, example.label])[:16], "target": example.label}
    item |= {"question": "\n".join(text[:400] for text in example.texts), "label": label, "predictions": predictions}
    values = {"acc": predictions.count(label) / len(predictions), MACRO_F1: [label, *predictions]}
    return item | {"replies": [[", ".join(data.labels[each] for each in predictions)]], "values": values}
