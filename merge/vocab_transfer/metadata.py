"""The tokenizer, config and generation config of a model with a new vocabulary.

Generation keeps its sampling settings, and stops at the new EOS and at the model's old stop tokens. Settings without a
counterpart are dropped with a warning. A new tokenizer without a chat template gets the model's, if its markers exist.
BOS, [CLS] and [SEP] go around texts as before, unless the new tokenizer adds tokens of its own.
"""

import re
from itertools import compress
from typing import Any

from tokenizers import processors
from transformers import AddedToken

from llm_foundry.merge.vocab_transfer.matching import find_end_of_turn
from llm_foundry.shared.chats.templates import get_template
from llm_foundry.shared.models.loading import SourceModel
from llm_foundry.shared.models.saving import ModelMetadata
from llm_foundry.shared.models.tensor_layout import resize_config
from llm_foundry.shared.models.tokenizer import load_backend, serialize_backend
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log

_HOLDS_IDS = re.compile(r"_token_(id|ids|index)$|suppress_tokens$")
_HOLDS_SEQUENCES = ("bad_words_ids", "force_words_ids", "sequence_bias", "forced_decoder_ids")
_OWN = ("bos_token_id", "eos_token_id", "pad_token_id")


def choose_template(old: Any, new: Any, keep_old: bool) -> None:
    """Leave `new` with a template whose markers are all single tokens."""
    template, ids = get_template(old), new.get_vocab()
    markers = [token for token in old.added_tokens_decoder.values() if token.content.strip()]
    lacking = [token for token in markers if token.content in template and token.content not in ids]
    if keep_old:
        if not template:
            raise UserError("--keep-chat-template: the model has none.")
        if lacking:
            log.info(f"Adding the template's markers to the tokenizer: {' '.join(each.content for each in lacking)}")
        new.add_tokens([AddedToken(each.content, special=each.special, normalized=False) for each in lacking])
        new.chat_template = old.chat_template
    elif get_template(new):
        if template and template != get_template(new):
            log.info("The chat template is now the tokenizer's. --keep-chat-template keeps the model's own.")
    elif lacking:
        log.warning(
            f"The result has no chat template: the tokenizer has none, and lacks the model's {lacking[0].content}. "
            "--keep-chat-template adds the markers."
        )
    else:
        new.chat_template = old.chat_template


def keep_post_processor(old: Any, new: Any, new_ids: dict[int, int]) -> None:
    """Add the old tokenizer's BOS and the like to each text, if the new one adds nothing by itself."""
    if new.num_special_tokens_to_add() or not old.num_special_tokens_to_add():
        return
    backend = load_backend(serialize_backend(old))
    new_ids = ({} if new.bos_token_id is None else {old.bos_token_id: new.bos_token_id}) | new_ids
    probes = backend.encode("a"), backend.encode("a", "a")
    frame = [number for each in probes for number in compress(each.ids, each.special_tokens_mask)]
    if lost := [number for number in frame if number not in new_ids]:
        log.warning(f"The model expects {old.convert_ids_to_tokens(lost[0])} in each text, and now has no such token.")
        return
    names = {number: new.convert_ids_to_tokens(new_ids[number]) for number in frame}
    single, pair = (_to_template(probe, names) for probe in probes)
    special = [(name, new_ids[number]) for number, name in names.items()]
    new.backend_tokenizer.post_processor = processors.TemplateProcessing(single, pair, special)
    log.info(f"The tokenizer now frames a text as the model's own did: {new.decode(new.encode('text'))}")


def _to_template(probe: Any, names: dict[int, str]) -> list[str]:
    """Describe an encoding in TemplateProcessing's terms, such as `[CLS]:0 $A:0 [SEP]:0 $B:1 [SEP]:1`."""
    words: list[str] = []
    for number, text, segment in zip(probe.ids, probe.sequence_ids, probe.type_ids, strict=True):
        word = f"{names[number] if text is None else ('$A', '$B')[text]}:{segment}"
        if text is None or word not in words:
            words.append(word)
    return words


def transfer_metadata(model: SourceModel, tokenizer: Any, rows: int, new_ids: dict[int, int]) -> ModelMetadata:
    """Return the new configs and tokenizer. `new_ids` maps the old ids that are kept."""
    config, old = resize_config(model.config, rows), model.require_tokenizer()
    bos, eos, pad = (getattr(tokenizer, key) for key in _OWN)
    # The pad id's embedding gets no gradient, which must not happen to a token that occurs in the text.
    own = dict(zip(_OWN, (bos, eos, None if pad in (bos, eos) else pad), strict=True))
    for part in (config, text) if (text := config.get_text_config()) is not config else (config,):
        for key, value in (_remap_ids(vars(part), new_ids) | own).items():
            if part is text or hasattr(part, key):
                setattr(part, key, value)
    turn = find_end_of_turn(tokenizer) if find_end_of_turn(old) in model.stop_ids else None
    stops = [each for each in dict.fromkeys([eos, turn, *map(new_ids.get, model.stop_ids)]) if each is not None]
    generation = model.generation and model.generation | _remap_ids(model.generation, new_ids)
    if generation:
        generation |= own | {"eos_token_id": stops if stops[1:] else next(iter(stops), None)}
        generation |= {"pad_token_id": eos if pad is None else pad, "_from_model_config": None}
    return ModelMetadata(config, tokenizer, {key: each for key, each in generation.items() if each is not None}, model)


def _remap_ids(values: dict[str, Any], new_ids: dict[int, int]) -> dict[str, Any]:
    """Return new values for the keys that hold old ids."""
    changes: dict[str, Any] = {}
    for key, value in values.items():
        if value is None or key in _OWN:
            continue
        if key in _HOLDS_SEQUENCES:
            log.warning(f"The setting {key} is dropped, since the new tokenizer splits words differently.")
            changes[key] = None
        elif _HOLDS_IDS.search(key) and isinstance(value, list):
            changes[key] = [new_ids[number] for number in value if number in new_ids]
        elif _HOLDS_IDS.search(key):
            changes[key] = new_ids.get(value)
            if changes[key] is None:
                log.warning(f"The setting {key} is dropped: the new tokenizer has no token for the id {value}.")
    return changes
