"""More or fewer rows in a model's embedding and head. Old tokens keep their ids and their rows."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AddedToken

from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.models.loading import SourceModel
from llm_foundry.shared.models.saving import ModelMetadata, make_model_job, map_tensors, save_model
from llm_foundry.shared.models.tensor_layout import resize_config
from llm_foundry.shared.models.tokenizer import get_vocab_size, load_tokenizer
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.units import round_up


@dataclass(frozen=True)
class ResizeOptions:
    """Settings of resize_embeddings.py."""

    model: str
    tokenizer: str | None = None
    add_tokens: list[str] | None = None
    add_special_tokens: list[str] | None = None
    size: int | None = None
    pad_to_multiple_of: int = 1


def find_tokens_without_row(tokenizer: Any, rows: int) -> list[str]:
    ids = tokenizer.get_vocab()
    return sorted((token for token, number in ids.items() if number >= rows), key=ids.__getitem__)


def resize(options: ResizeOptions, out: OutputOptions) -> None:
    model = SourceModel.open(options.model)
    tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else model.require_tokenizer()
    own = tokenizer if model.tokenizer is None else model.tokenizer
    known = {token: number for token, number in own.get_vocab().items() if number < model.layout.vocab_size}
    if moved := known.items() - tokenizer.get_vocab().items():
        token, number = min(moved, key=lambda item: item[1])
        raise UserError(
            f"--tokenizer {options.tokenizer} does not have {token!r} at id {number}, as the model's own has. "
            "For another vocabulary, use merge/transplant.py."
        )
    tokenizer.chat_template = tokenizer.chat_template or own.chat_template
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in options.add_tokens or ()])
    tokenizer.add_tokens([AddedToken(token, special=True) for token in options.add_special_tokens or ()], True)
    for token in (*(options.add_tokens or ()), *(options.add_special_tokens or ())):
        # Byte-level decoders take the letters of an added token for bytes, so "á" comes back as half a character.
        if (decoded := tokenizer.decode(tokenizer.convert_tokens_to_ids(token))).strip() != token.strip():
            advice = "For words of a new language, train a tokenizer and use merge/transplant.py."
            raise UserError(f"This tokenizer would decode the added token {token!r} as {decoded!r}. {advice}")
    ids, needed = tokenizer.get_vocab(), get_vocab_size(tokenizer)
    if options.size and options.size < needed:
        raise UserError(f"--size {options.size:,} is too small: the tokenizer needs {needed:,} rows.")
    rows = round_up(options.size or max(needed, model.layout.vocab_size), options.pad_to_multiple_of)
    new = sorted(ids.keys() - known.keys(), key=ids.__getitem__)
    before = model.layout.vocab_size
    log.info(f"{before:,} rows become {rows:,}, for {len(ids):,} tokens, of which {len(new):,} are new")

    def edit(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name not in model.layout.vocab_tensors:
            return tensor
        # At the mean, a new token is neither likely nor out of reach. A spare row that it takes over may be either.
        mean = tensor[sorted(known.values())].float().mean(0).to(tensor.dtype)
        resized = torch.cat([tensor[:rows], mean.expand(max(rows - len(tensor), 0), *mean.shape)])
        resized[[ids[token] for token in new]] = mean
        return resized

    def work(folder: OutputDir) -> dict[str, Any]:
        metadata = ModelMetadata(resize_config(model.config, rows), tokenizer, model.generation, model)
        tensors = map_tensors(model, folder, edit)
        return save_model(folder, _update_special_ids(metadata, known), tensors, {"new_tokens": len(new)})

    job = make_model_job({"rows": rows, "new_tokens": new}, out, [model], tokenizer)
    run_stage(job, out, work)


def _update_special_ids(metadata: ModelMetadata, known: dict[str, int]) -> ModelMetadata:
    """Put a new pad or EOS token into the configs."""
    tokenizer: Any = metadata.tokenizer
    changes = {}
    if tokenizer.eos_token is not None and tokenizer.eos_token not in known:
        changes["eos_token_id"] = list(dict.fromkeys([tokenizer.eos_token_id, *metadata.origin.stop_ids]))
        # The pretrainer's export takes its stop token from the config.
        metadata.config.get_text_config().eos_token_id = tokenizer.eos_token_id
    if tokenizer.pad_token is not None and tokenizer.pad_token not in known:
        changes["pad_token_id"] = tokenizer.pad_token_id
    return replace(metadata, generation=metadata.generation and metadata.generation | changes)
