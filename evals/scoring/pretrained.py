"""Loading and tokenizing for the scores that do not go through the harness's own back ends."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from llm_foundry.evals.scoring.settings import EvalSettings
from llm_foundry.shared.chats.encoder import ChatEncoder
from llm_foundry.shared.models.device import choose_device
from llm_foundry.shared.models.meta_model import get_position_offset
from llm_foundry.shared.models.tokenizer import (
    adds_bos,
    build_backend,
    get_bos_eos_ids,
    load_tokenizer,
    serialize_backend,
)
from llm_foundry.shared.utils.errors import UserError

NAN_MESSAGE = "The model gives NaN. Its weights are broken, or they overflow in this --dtype."
_USUAL_CONTEXT = 512  # for a model with relative positions, whose config names no limit


def open_tokenizer(folder: Path, settings: EvalSettings) -> Any:
    return load_tokenizer(settings.model_args.get("tokenizer", str(folder)), "The model")


def load_pretrained(
    auto: Any, folder: Path, settings: EvalSettings, may_be_new: Callable[[Any, str], bool], **arguments: Any
) -> Any:
    """Load a model with one of transformers' heads. Only the weights that `may_be_new` accepts can be missing."""
    if unmerged := sorted(settings.model_args.keys() & {"peft", "delta"}):
        raise UserError(f"--model-args {unmerged[0]} works for neither masked models nor probes. Merge the weights.")
    arguments |= {key: value for key, value in settings.model_args.items() if key != "tokenizer"}
    arguments.setdefault("trust_remote_code", False)
    model, report = auto.from_pretrained(folder, **arguments, output_loading_info=True)
    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    if missing := sorted(name for name in new if not may_be_new(model, name)):
        raise UserError(f"It lacks {len(missing)} weight(s), such as {missing[0]}, which would be random.")
    return model.to(choose_device())


def get_context_length(model: Any, asked: int | None) -> int:
    """Return how many tokens a row may have, with its special ones."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not positions:
        return asked or _USUAL_CONTEXT
    longest = int(positions - get_position_offset(model))
    if asked and asked > longest:
        raise UserError(f"--max-length is {asked:,}, and the model has positions for {longest:,} tokens.")
    return asked or longest


def build_text_tokenizer(tokenizer: Any, add_bos: bool | None) -> tuple[Tokenizer, list[int], list[int]]:
    """Return a tokenizer for which a typed mask token is text, and the ids before and after a text.

    Those are the ones of encode.py, so of pretraining. Our own tokenizers would add none by themselves.
    """
    backend = build_backend(ChatEncoder.of(tokenizer, serialize_backend(tokenizer), None).text_backend)
    bos, eos = get_bos_eos_ids(tokenizer)
    wants_bos = adds_bos(tokenizer, or_cls=True) if add_bos is None else add_bos
    prefix, suffix = [bos] if wants_bos and bos is not None else [], [] if eos is None else [eos]
    if backend.encode("").ids != prefix + suffix:
        start, end = ["BOS"] * len(prefix), ["EOS"] * len(suffix)
        markers = list(zip(start + end, prefix + suffix, strict=True))
        backend.post_processor = TemplateProcessing([*start, "$A", *end], [*start, "$A", *end, "$B", *end], markers)
    return backend, prefix, suffix
