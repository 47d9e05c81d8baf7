"""The harness's back end for masked language models, which scores by pseudo-log-likelihood.

Each scored token is masked in a copy of its text, and the log-probabilities of the hidden tokens are summed. So a text
of n tokens takes n rows. Only rows of one length share a batch, and nothing is padded.

--batch-size counts those rows, and auto takes about 2,048 tokens on a CPU and 32,768 on a GPU. --model-args go to
from_pretrained. A result records "likelihood": "pseudo".
"""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lm_eval.api.model import LM
from transformers import AutoModelForMaskedLM

from llm_foundry.evals.scoring.pretrained import (
    NAN_MESSAGE,
    build_text_tokenizer,
    get_context_length,
    load_pretrained,
    open_tokenizer,
)
from llm_foundry.evals.scoring.settings import EvalOptions, EvalSettings
from llm_foundry.shared.inputs.conversations import count_common_prefix
from llm_foundry.shared.models.tokenizer import hash_vocabulary
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.progress import show_progress

CANNOT_GENERATE = "A masked model cannot generate text. It is scored on choices, minimal pairs, text and --probe."
_BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}


class _Window(NamedTuple):
    ids: tuple[int, ...]
    """Without special tokens."""
    first: int
    """The tokens from here on are scored, and those before are only seen."""


class PseudoLikelihoodLM(LM):
    """A masked language model behind the harness's interface."""

    def __init__(self, model: Any, tokenizer: Any, settings: EvalSettings, batch_size: int | str) -> None:
        super().__init__()
        if tokenizer.mask_token_id is None:
            raise UserError("It is a masked model, and its tokenizer has no mask token.")
        self.model, self.tokenizer, self.batch_size = model, tokenizer, batch_size
        self.texts, self.prefix, self.suffix = build_text_tokenizer(tokenizer, settings.add_bos)
        self.max_length = get_context_length(model, settings.max_length)
        self.room = self.max_length - len(self.prefix + self.suffix)
        if self.room < 1:
            raise UserError(f"--max-length {self.max_length} leaves no room beside the special tokens.")
        self.counts: Counter[str] = Counter()

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        """Score each continuation, with its context in view."""
        windows = []
        for context, continuation in (request.args for request in requests):
            ids = self._encode(context + continuation)
            # A token that spans the boundary belongs to the continuation, and so does the space before it.
            answer = len(ids) - count_common_prefix(self._encode(context.rstrip()), ids)
            if not answer:
                raise UserError(f"The tokenizer gives no token for the answer {continuation[:40]!r}.")
            if answer > self.room:
                raise UserError(f"An answer of {answer:,} tokens does not fit the context of {self.max_length:,}.")
            self._count(ids[-answer:], is_cut=len(ids) > self.room)
            windows.append(_Window(kept := ids[-self.room :], len(kept) - answer))
        scores = self._score(windows)
        return [scores[window] for window in windows]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        """Score every token of each text once. As in the harness, a last window reaches back until it is full."""
        texts = []
        for request in requests:
            self._count(ids := self._encode(request.args[0]), is_cut=False)
            spans = ((start, min(start + self.room, len(ids))) for start in range(0, len(ids), self.room))
            texts.append([_Window(own := ids[max(0, b - self.room) : b], len(own) - (b - a)) for a, b in spans])
        scores = self._score([window for windows in texts for window in windows])
        return [sum((scores[window][0] for window in windows), 0.0) for windows in texts]

    def generate_until(self, requests: list[Any]) -> list[str]:
        raise UserError(CANNOT_GENERATE)

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self.texts.encode(text, add_special_tokens=False).ids)

    def _count(self, scored: tuple[int, ...], is_cut: bool) -> None:
        """An unknown token is easy to predict, so a tokenizer that lacks a script would seem to know it well."""
        self.counts.update(requests=1, prompts_cut=int(is_cut), unknown=int(self.tokenizer.unk_token_id in scored))

    def _score(self, windows: list[_Window]) -> dict[_Window, tuple[float, bool]]:
        """Return each window's pseudo-log-likelihood, and whether each of its tokens was the likeliest."""
        scores = dict.fromkeys(windows, (0.0, True))  # equal windows are scored once, so they tie exactly
        done, total = 0, sum(len(window.ids) - window.first for window in scores)
        with show_progress("Masked tokens", total) as report:
            for batch in self._iter_batches(list(scores)):
                for (window, _), likelihood, is_top in zip(batch, *self._predict(batch), strict=True):
                    scores[window] = (scores[window][0] + likelihood, scores[window][1] and is_top)
                report(done := done + len(batch))
        return scores

    def _iter_batches(self, windows: list[_Window]) -> Iterator[list[tuple[_Window, int]]]:
        """Yield windows, each with a place to mask. The longest come first, so that memory fails at once."""
        ordered = sorted(windows, key=lambda window: -len(window.ids))
        for length, group in groupby(ordered, key=lambda window: len(window.ids)):
            fitting = max(1, _BATCH_TOKENS[self.model.device.type] // length)
            rows = ((window, place) for window in group for place in range(window.first, length))
            while batch := list(islice(rows, fitting if self.batch_size == "auto" else int(self.batch_size))):
                yield batch

    @torch.inference_mode()
    def _predict(self, batch: list[tuple[_Window, int]]) -> tuple[list[float], list[bool]]:
        device = self.model.device
        ids = torch.tensor([[*self.prefix, *window.ids, *self.suffix] for window, _ in batch], device=device)
        rows = torch.arange(len(batch), device=device)
        places = torch.tensor([len(self.prefix) + place for _, place in batch], device=device)
        targets = ids[rows, places]
        ids[rows, places] = self.tokenizer.mask_token_id

        def keep_masked(_module: Any, _inputs: Any, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state[rows, places, None]  # (rows, 1, hidden)

        with self.model.base_model.register_forward_hook(keep_masked):  # all logits would outweigh the model
            logits = self.model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits.squeeze(1).float()
        likelihoods = -torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        if likelihoods.isnan().any():
            raise FoundryError(NAN_MESSAGE)
        return likelihoods.tolist(), (logits.argmax(-1) == targets).tolist()


def open_masked_model(
    folder: Path, settings: EvalSettings, options: EvalOptions, dtype: str
) -> tuple[PseudoLikelihoodLM, dict[str, Any]]:
    """Return the harness's model, and what the settings came to for it."""
    if settings.backend != "transformers" or settings.apply_chat_template:
        raise UserError("It is a masked model. Score it without --backend vllm and --apply-chat-template.")
    tokenizer = open_tokenizer(folder, settings)
    loaded = load_pretrained(AutoModelForMaskedLM, folder, settings, lambda *_: False, dtype=dtype)
    model = PseudoLikelihoodLM(loaded, tokenizer, settings, options.batch_size)
    used = {"likelihood": "pseudo", "dtype": str(loaded.dtype).removeprefix("torch."), "max_length": model.max_length}
    used |= {"add_bos": bool(model.prefix), "one_bos": True, "batch_size": options.batch_size}
    return model, used | {"think_end_token": None, "chat_template": None, "tokenizer": hash_vocabulary(tokenizer)}
