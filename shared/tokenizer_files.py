"""Loading a tokenizer, and telling whether two give ids the same meaning."""

import functools
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from llm_foundry.shared.charsets import marked_encoding
from llm_foundry.shared.config import parse_config
from llm_foundry.shared.errors import UserError, first_line, suggest
from llm_foundry.shared.files import digest
from llm_foundry.shared.logs import log
from llm_foundry.shared.manifest import STATE, find_manifest, unfinished

# Our BPE merges never cross these pieces. Lengths are capped, because merging is quadratic in a piece's length.
_MARK = r"\p{M}\x{200C}\x{200D}"  # marks and joiners stay with their letters, as in Hindi and Persian
PIECES = "|".join(
    [
        rf" ?[\p{{L}}{_MARK}]{{1,256}}[{_MARK}]{{0,32}}",
        r"\p{N}",
        rf" ?[^\s\p{{N}}\p{{L}}{_MARK}]{{1,256}}",
        r"[\r\n]{1,256}",  # whole, so that a prompt's last newlines get the same tokens before an answer
        r"[^\S\r\n]{1,256}(?!\S)",  # leaves the last space to the word that follows
        r"\s",
    ]
)

_EDITED_BY_HAND = ("config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja")
_PROBE = "The nation's 12345 ações,\n\n    हिन्दी বাংলা Größe 中文!"


def is_hub_name(name: str) -> bool:
    """Tell a name on the Hub from a path, which need not exist yet."""
    return re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) is not None and not Path(name.split("/")[0]).exists()


def check_pretrained(name: str, flag: str) -> None:
    """Refuse an unfinished folder, and a misspelt path, which transformers would look up on the Hub."""
    path = Path(name)
    if path.is_dir():
        if (path / STATE).exists() and find_manifest(path) is None:
            raise unfinished(path)
        for file in (path / each for each in _EDITED_BY_HAND if (path / each).is_file()):
            _check_readable(file)
    elif path.exists():
        raise UserError(f"{flag} {name} is a file. Give the folder that holds it.")
    elif not is_hub_name(name):
        raise UserError(f"{flag} {name}: no such folder.")
    elif "/" not in name and (hint := suggest(name, filter(os.path.isdir, os.listdir()))).startswith("Did"):
        raise UserError(f"{flag} {name}: no such folder. {hint} For the Hub, write OWNER/NAME.")


def _check_readable(file: Path) -> None:
    """transformers would put a template's byte-order mark into each prompt, and skip bad generation settings."""
    content = file.read_bytes()
    if marked_encoding(content) or content.decode(errors="ignore").encode() != content:
        raise UserError(f"{file}: save it as UTF-8 without a byte-order mark (BOM). transformers reads nothing else.")
    if file.suffix == ".json":
        parse_config(content, ".json", str(file))


def load_tokenizer(name: str, flag: str = "--tokenizer") -> Any:
    """Load a tokenizer from a folder or the Hub."""
    check_pretrained(name, flag)
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # tokenizers raises the bare class for a damaged file
        kind = "holds no tokenizer" if Path(name).is_dir() else "is no folder, nor a tokenizer on the Hub"
        raise UserError(f"{flag} {name} {kind}: {first_line(error)}.") from None
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{flag} {name} has no tokenizer.json.")
    return tokenizer


def check_beside(tokenizer: Any, config: Any, advice: str) -> None:
    """Beside some kinds of model, transformers takes only a tokenizer's vocabulary, and adds that family's rules."""
    with tempfile.TemporaryDirectory() as folder:
        for part in (config, tokenizer):
            part.save_pretrained(folder)
        loaded = load_tokenizer(folder)
    ids, loaded_ids = tokenizer.encode(_PROBE), loaded.encode(_PROBE)
    problem = f"transformers loads this tokenizer as a {type(loaded).__name__} beside a {config.model_type} model"
    if loaded.get_vocab() != tokenizer.get_vocab() or tokenizer.decode(loaded_ids) != tokenizer.decode(ids):
        raise UserError(f"{problem}, which changes what its ids mean. Take a tokenizer of that kind.")
    if loaded_ids != ids:
        log.warning(f"{problem}, which splits some text differently. {advice}")


def tokenizer_hash(tokenizer: Any) -> str:
    """Hash the vocabulary alone: saving and loading rewrite the rest of a tokenizer's files."""
    return digest(tokenizer.get_vocab())


def vocabulary_size(tokenizer: Any) -> int:
    """Return one more than the highest id. Added tokens count, and ids may have gaps."""
    return int(max(tokenizer.get_vocab().values())) + 1


def plain_backend(tokenizer: Any) -> str:
    """Serialise the tokenizer without the truncation, padding or dropout that it may have been saved with."""
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    return str(backend.to_str())


@functools.lru_cache(maxsize=1)
def load_backend(serialised: str) -> Any:
    backend = Tokenizer.from_str(serialised)
    backend.encode_special_tokens = True  # an EOS that is spelt out in a document stays text
    return backend
