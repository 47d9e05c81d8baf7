"""Loading a tokenizer, and telling whether two give ids the same meaning."""

import functools
import json
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from llm_foundry.shared.models.names import check_pretrained
from llm_foundry.shared.utils.errors import UserError, first_line
from llm_foundry.shared.utils.files import digest

# Split patterns: BPE merges never cross the pieces that they match.
# llama.cpp and the fast encoders know Qwen3.5's by its text, so not a character of it may change.
QWEN35_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_PATTERN = QWEN35_PATTERN.replace(r"[\p{L}\p{M}]", r"\p{L}").replace(r"\p{M}", "")
LLAMA3_PATTERN = QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"  # built into ByteLevel
_MARK = r"\p{M}\x{200C}\x{200D}"  # here the joiners stay within their words too, as in Persian and Sinhala
KEEP_JOINERS_PATTERN = "|".join(
    [
        rf" ?[\p{{L}}{_MARK}]{{1,256}}[{_MARK}]{{0,32}}",
        r"\p{N}",
        rf" ?[^\s\p{{N}}\p{{L}}{_MARK}]{{1,256}}",
        r"[\r\n]{1,256}",  # whole, so that a prompt's last newlines get the same tokens before an answer
        r"[^\S\r\n]{1,256}(?!\S)",  # leaves the last space to the word that follows
        r"\s",
    ]
)

_PROBE = "The nation's 12345 ações,\n\n    हिन्दी বাংলা Größe 中文!"


def describe_split(pattern: str) -> dict[str, Any]:
    """Return the step of a tokenizer.json that splits by this pattern."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def load_tokenizer(name: str, flag: str = "--tokenizer") -> Any:
    """Load a tokenizer from a folder or the Hub."""
    place, revision = check_pretrained(name, flag)
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(place, revision=revision, trust_remote_code=False)
    except Exception as error:  # tokenizers raises the bare class for a damaged file
        kind = "holds no tokenizer" if Path(name).is_dir() else "is no folder, nor a tokenizer on the Hub"
        raise UserError(f"{flag} {name} {kind}: {first_line(error)}.") from None
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{flag} {name} has no tokenizer.json.")
    return tokenizer


def pin_tokenizer(tokenizer: Any, config: Any) -> bool:
    """Make `tokenizer.save_pretrained` write files that load as this very tokenizer beside a model of `config`.

    Beside some families, AutoTokenizer takes only the vocabulary and adds that family's rules for splitting text.
    Returns whether that had to be prevented. Call it before saving a tokenizer into a model's folder.
    """
    if _loads_unchanged(tokenizer, config):
        return False
    # In tokenizer_config.json this key runs no code. It makes any class take tokenizer.json as it is.
    tokenizer.init_kwargs["trust_remote_code"] = True
    for role in ("bos_token", "eos_token", "pad_token", "unk_token"):  # or the family's defaults would be added
        if role not in tokenizer.special_tokens_map:
            tokenizer.init_kwargs[role] = None
    if not _loads_unchanged(tokenizer, config):
        raise UserError(
            f"Beside a {config.model_type} model, transformers would load {tokenizer.name_or_path} with other rules, "
            "and encode text differently. Take a tokenizer of that family, or another kind of model."
        )
    return True


def _loads_unchanged(tokenizer: Any, config: Any) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        for part in (config, tokenizer):
            part.save_pretrained(folder)
        return _describe_behaviour(load_tokenizer(folder)) == _describe_behaviour(tokenizer)


def _describe_behaviour(tokenizer: Any) -> list[Any]:
    rules, ids = json.loads(serialize_backend(tokenizer)), tokenizer.encode(_PROBE)
    model = {key: value for key, value in rules["model"].items() if value}  # classes differ in how they say "none"
    return [rules["normalizer"], rules["pre_tokenizer"], model, tokenizer.get_vocab(), ids, tokenizer.decode(ids)]


def hash_vocabulary(tokenizer: Any) -> str:
    """Hash the vocabulary alone: saving and loading rewrite the rest of a tokenizer's files."""
    return digest(tokenizer.get_vocab())


def get_vocab_size(tokenizer: Any) -> int:
    """Return one more than the highest id. Added tokens count, and ids may have gaps."""
    return int(max(tokenizer.get_vocab().values())) + 1


def get_bos_eos_ids(tokenizer: Any) -> tuple[int | None, int | None]:
    """Return the ids that start and end a text. BERT's family calls them CLS and SEP."""
    bos = tokenizer.cls_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    return bos, tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id


def adds_bos(tokenizer: Any, or_cls: bool = False) -> bool:
    """Tell whether the tokenizer puts its BOS before a text. With `or_cls`, CLS stands in for a missing BOS."""
    bos = get_bos_eos_ids(tokenizer)[0] if or_cls else tokenizer.bos_token_id
    return bool(tokenizer.encode("a")[:1] == [bos])


def serialize_backend(tokenizer: Any) -> str:
    return reset_backend_options(tokenizer.backend_tokenizer.to_str())


def reset_backend_options(serialised: str) -> str:
    """Remove the truncation, padding or dropout that a tokenizer may have been saved with."""
    backend = Tokenizer.from_str(serialised)
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    return str(backend.to_str())


def build_backend(serialised: str) -> Any:
    """Return a new `tokenizers.Tokenizer` for typed text, which the caller may change."""
    backend = Tokenizer.from_str(serialised)
    backend.encode_special_tokens = True  # an EOS that is spelt out in a document stays text
    return backend


@functools.lru_cache(maxsize=1)
def load_backend(serialised: str) -> Any:
    """Return the process's one copy of `build_backend`, which no caller may change."""
    return build_backend(serialised)
