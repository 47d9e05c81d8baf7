"""The special token ids in a model's config. A family's defaults belong to its maker's tokenizer."""

import re
from collections.abc import Iterator
from typing import Any

from llm_foundry.shared.utils.errors import UserError

_KEY = re.compile(r"(\w+)_token_(?:id|index)|(bos|eos|pad|unk|mask)_index")
_TEXT_ROLES = ("bos", "eos", "pad", "unk", "mask", "cls", "sep")


def get_token_role(key: str) -> str | None:
    """Return the role, such as "eos", whose id a config's key holds."""
    return match[1] or match[2] if (match := _KEY.fullmatch(key)) else None


def is_foreign(value: Any, tokenizer: Any) -> bool:
    """Tell whether an id, or one in a list, is no special token of the tokenizer."""
    special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder, None}
    return not special.issuperset(_as_list(value))


def get_token_id(role: str, tokenizer: Any | None) -> int | None:
    own: int | None = getattr(tokenizer, f"{role}_token_id", None)
    # The pad id's embedding is frozen at zero, which must not happen to a token that occurs in the text.
    return None if role == "pad" and own in (get_token_id("bos", tokenizer), get_token_id("eos", tokenizer)) else own


def use_tokenizers_ids(config: Any, tokenizer: Any | None, section: dict[str, Any]) -> None:
    """Set each id that `[model]` does not give. A pretrained model keeps those that agree with the tokenizer."""
    given = {*section, *section.get("text_config", ())}
    for part, key, role, value in _iter_ids(config):
        if key in given:
            if tokenizer is not None and is_foreign(value, tokenizer):
                raise UserError(f"[model]: {key} is {value}, which is no special token of the tokenizer. Remove it.")
        elif "name_or_path" not in section:
            _replace(part, key, role, tokenizer)
        elif tokenizer is not None:
            own = getattr(tokenizer, f"{role}_token_id", None)
            if is_foreign(value, tokenizer) or own not in (None, *_as_list(value)):
                _replace(part, key, role, tokenizer)


def check_placeholders(config: Any, tokenizer: Any) -> None:
    """Refuse a model that would mark images or sound with ids that the tokenizer does not keep for that."""
    for key, value in vars(config).items():
        if get_token_role(key) and is_foreign(value, tokenizer):
            raise UserError(
                f"[model]: {config.model_type} has {key} = {value}, which is no special token of the tokenizer. "
                f"Set it to one, or take the text model alone: {config.get_text_config().model_type}."
            )


def replace_foreign_ids(config: Any, tokenizer: Any) -> bool:
    """Correct the ids that are no special tokens, and tell whether there were any."""
    foreign = [(part, key, role) for part, key, role, value in _iter_ids(config) if is_foreign(value, tokenizer)]
    for part, key, role in foreign:
        _replace(part, key, role, tokenizer)
    return bool(foreign)


def _iter_ids(config: Any) -> Iterator[tuple[Any, str, str, Any]]:
    """Yield the ids that are set. The placeholders for images and sound, around a text model, must stay numbers."""
    text = config.get_text_config()
    for part in (config,) if text is config else (config, text):
        for key, value in list(vars(part).items()):
            if (role := get_token_role(key)) and value is not None and (part is text or role in _TEXT_ROLES):
                yield part, key, role, value


def _replace(part: Any, key: str, role: str, tokenizer: Any | None) -> None:
    own = get_token_id(role, tokenizer)
    declared = type(part).__dataclass_fields__.get(key)
    if own is None and declared and "None" not in str(declared.type):  # the family insists on a number
        if tokenizer is None:
            return
        stand_in = {"cls": "bos", "sep": "eos", "decoder_start": "eos"}.get(role, role)
        if (own := get_token_id(stand_in, tokenizer)) is None:
            advice = "Set it to the id of one of its special tokens."
            raise UserError(f"[model]: {part.model_type} needs {key}, and the tokenizer has no such token. {advice}")
    setattr(part, key, own)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
