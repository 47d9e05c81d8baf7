"""The chat vector: ADAPTED + weight * (INSTRUCT - BASE), where the three may have different vocabularies.

mergekit's task arithmetic gives a token that BASE lacks no difference at all, and adds to a chat marker whatever
drift its unused row had in continued pretraining.

Here rows of the embedding, the head and its bias are matched by token:
- A token of all three gets the sum.
- One that only ADAPTED has gets the mean difference of the pieces into which BASE splits it, or, if it is special and
  has none, that of all tokens.
- A marker keeps INSTRUCT's row, at any weight. That is an added token which is special, is in the chat template, or is
  missing from BASE, but not BASE's BOS, EOS or unknown token. Pretraining only makes a marker less likely, so with that
  change added the model might not end its answers.

A marker that ADAPTED lacks is appended, so its id may change, unless it is a reserved token of BASE under a new name.
The config is INSTRUCT's, with any key that ADAPTED changed.
"""

import json
from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from llm_foundry.merge.merging.compatibility import check_shapes, get_model_settings
from llm_foundry.merge.vocab_transfer.embeddings import average_pieces
from llm_foundry.merge.vocab_transfer.matching import match_text
from llm_foundry.merge.vocab_transfer.metadata import keep_post_processor, transfer_metadata
from llm_foundry.shared.chats.templates import get_template
from llm_foundry.shared.models.loading import SourceModel
from llm_foundry.shared.models.saving import save_model
from llm_foundry.shared.models.token_bytes import ByteVocabulary
from llm_foundry.shared.models.tokenizer import get_bos_eos_ids, get_vocab_size, serialize_backend
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log

_TOKENIZER_SETTINGS = ("chat_template", "model_max_length", "model_input_names", "padding_side", "extra_special_tokens")


class ChatVector:
    """Checks the three models and matches their tokens, which reads no weights, and then writes the result."""

    def __init__(self, adapted: SourceModel, instruct: SourceModel, base: SourceModel) -> None:
        self._models = adapted, instruct, base
        _check_models(adapted, instruct, base)
        self._tokenizer = _join_tokenizers(*(model.require_tokenizer() for model in self._models))
        size = get_vocab_size(self._tokenizer)
        is_smaller = size < get_vocab_size(instruct.require_tokenizer())
        self._spare = [] if is_smaller else list(range(size, instruct.layout.vocab_size))
        """INSTRUCT's rows without a token."""
        self._rows = max(size + len(self._spare), adapted.layout.vocab_size)
        own = ByteVocabulary(self._tokenizer)
        theirs = [ByteVocabulary(model.require_tokenizer()) for model in self._models]
        # Each maps the result's ids to a model's.
        self._adapted, self._instruct, in_base = (
            match_text(vocabulary, own, model.layout.vocab_size)
            for vocabulary, model in zip(theirs, self._models, strict=True)
        )
        untrained = _list_untrained_markers(instruct, base)
        in_both = match_text(theirs[1], theirs[2], instruct.layout.vocab_size)
        self._trained = {old: new for old, new in in_both.items() if new not in untrained}
        """From BASE's ids to INSTRUCT's, for the tokens that have a difference."""
        self._copied = {
            number: row
            for number, row in self._instruct.items()
            if number not in self._adapted or in_base.get(number) not in self._trained
        }
        self._pieces: dict[int, list[int]] = {}
        """The tokens of BASE whose differences a token gets the mean of. An old token is its own only piece."""
        for number in self._adapted.keys() - self._copied.keys():
            pieces = [in_base[number]] if number in in_base else theirs[2].split(own.bytes.get(number, b""))
            if known := [piece for piece in pieces if piece in self._trained]:
                self._pieces[number] = known
        self._counts = {"new_tokens": len(self._adapted.keys() - self._instruct.keys()), "markers": len(self._copied)}

    def write(self, folder: OutputDir, weight: float, dtype: str | None) -> dict[str, Any]:
        adapted, instruct, base = self._models
        log.info(f"Adding {weight:g} x ({instruct.name} - {base.name}) to {adapted.name}")
        new_ids = {theirs: number for number, theirs in self._instruct.items()}
        keep_post_processor(instruct.require_tokenizer(), self._tokenizer, new_ids)
        metadata = transfer_metadata(instruct, self._tokenizer, self._rows, new_ids)
        _keep_adapted_settings(metadata.config, adapted, base)
        files = [model.open_weights(folder.work / f"converted-{n}") for n, model in enumerate(self._models)]

        def iter_tensors() -> Iterator[tuple[str, torch.Tensor]]:
            for name in instruct.layout.shapes:
                stored = [file.read(name) for file in files]
                if not stored[0].is_floating_point():
                    yield name, stored[0]
                    continue
                own, tuned, start = (tensor.float() for tensor in stored)
                by_token = name in instruct.layout.vocab_tensors
                result = self._add_rows(own, tuned, start, weight) if by_token else own + weight * (tuned - start)
                widest = reduce(torch.promote_types, (tensor.dtype for tensor in stored))
                yield name, result.to(getattr(torch, dtype) if dtype else widest)

        return save_model(folder, metadata, iter_tensors(), self._counts, self._models)

    def _add_rows(self, own: torch.Tensor, tuned: torch.Tensor, start: torch.Tensor, weight: float) -> torch.Tensor:
        shape = (self._rows, *own.shape[1:])
        own, tuned, start = (tensor.reshape(len(tensor), -1) for tensor in (own, tuned, start))  # a bias has rows too
        differences, trained = torch.zeros_like(start), list(self._trained)
        differences[trained] = weight * (tuned[list(self._trained.values())] - start[trained])
        # Without known pieces, a row moves as the others do on average, so that its token is as likely as before.
        result = differences[trained].mean(0).repeat(self._rows, 1)
        result[list(self._pieces)] = average_pieces(differences, list(self._pieces.values()))
        result[: len(own)] += own  # the result keeps ADAPTED's ids
        result[self._spare] = tuned[self._spare]
        result[list(self._copied)] = tuned[list(self._copied.values())]
        return result.reshape(shape)


def _check_models(adapted: SourceModel, instruct: SourceModel, base: SourceModel) -> None:
    for model in (adapted, instruct, base):
        check_shapes(instruct, model, aligned=True)
        if get_vocab_size(model.require_tokenizer()) > model.layout.vocab_size:
            raise UserError(f"{model.name} has tokens without a row. Run tools/resize_embeddings.py on it first.")
    tokenizer, order = instruct.require_tokenizer(), "Give the adapted model first, and the instructed one second."
    if instruct is base:
        raise UserError(f"{instruct.name} is the base model too, so the chat vector would be 0. {order}")
    if not get_template(tokenizer):
        raise UserError(f"{instruct.name} has no chat template. {order}")
    known = base.require_tokenizer().get_vocab().keys() | tokenizer.get_added_vocab().keys()
    if odd := tokenizer.get_vocab().keys() - known:
        raise UserError(f"{instruct.name} has {len(odd):,} token(s) that {base.name} lacks, besides markers. {order}")


def _list_untrained_markers(instruct: SourceModel, base: SourceModel) -> set[int]:
    """Return the ids of INSTRUCT's special tokens and template's tags, but for those that frame BASE's texts."""
    tokenizer, old = instruct.require_tokenizer(), base.require_tokenizer()
    template = get_template(tokenizer)
    framing = old.convert_ids_to_tokens(
        [each for each in (*get_bos_eos_ids(old), old.unk_token_id) if each is not None]
    )
    return {
        number
        for number, token in tokenizer.added_tokens_decoder.items()
        if token.content not in framing and (token.special or (token.content.strip() and token.content in template))
    }


def _join_tokenizers(adapted: Any, instruct: Any, base: Any) -> Any:
    """Return ADAPTED's tokenizer under its own ids, with INSTRUCT's added tokens, special tokens and template."""
    serialised, ids = json.dumps(json.loads(serialize_backend(adapted))), adapted.get_vocab()
    markers = json.loads(serialize_backend(instruct))["added_tokens"]
    reserved = (adapted.get_added_vocab().keys() & base.get_added_vocab().keys()) - instruct.get_vocab().keys()
    for marker in markers:  # INSTRUCT may have renamed one of BASE's reserved tokens
        if marker["content"] not in ids and (old := base.convert_ids_to_tokens(marker["id"])) in reserved:
            serialised = serialised.replace(json.dumps(old), json.dumps(marker["content"]))
            ids[marker["content"]] = ids.pop(old)
    spec = json.loads(serialised)
    added = {token["content"]: token for token in spec["added_tokens"]}
    for marker in markers:
        if marker["content"] not in ids:  # its own id may be one of the new tokens' by now
            ids[marker["content"]] = max(ids.values()) + 1
        added[marker["content"]] = marker | {"id": ids[marker["content"]]}
    spec["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])
    settings = {key: getattr(instruct, key) for key in _TOKENIZER_SETTINGS} | instruct.special_tokens_map
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(spec)), **settings)


def _keep_adapted_settings(config: Any, adapted: SourceModel, base: SourceModel) -> None:
    """Put what continued pretraining changed, such as RoPE's base, into INSTRUCT's config."""
    own = adapted.config.get_text_config()
    before = get_model_settings(base.config.get_text_config())
    for key, value in get_model_settings(own).items():
        if key in before and value != before[key] and "_token_" not in key:
            log.info(f"The result keeps the {key} of {adapted.name}: {value}")
            setattr(config.get_text_config(), key, getattr(own, key))
