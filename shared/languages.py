"""Language codes. The project names a language as FineWeb-2 does: ISO 639-3 and script, `por_Latn`."""

import csv
import functools
import re
from importlib.resources import files

from llm_foundry.shared.errors import UserError, suggest


@functools.cache
def _spellings() -> dict[str, str]:
    """Map each accepted lower-case spelling to its full code, from datatrove's table of languages."""
    spellings: dict[str, str] = {}
    table = (files("datatrove") / "assets" / "tokenizer_assignment.csv").read_text(encoding="utf-8")
    # Several languages share one two-letter code, and one has the first claim: `zh` is Mandarin.
    for row in sorted(csv.DictReader(table.splitlines()), key=lambda row: row["default_code_1"] != "TRUE"):
        codes = list(filter(None, (row["code_3"], row["code_1"])))
        names = [f"{code}_{row['script']}" for code in codes]
        if row["default_script"] == "TRUE":
            names += codes
        for name in names:
            spellings.setdefault(name.lower(), f"{row['code_3']}_{row['script']}")
    return spellings


def language_code(name: str) -> str:
    """Return the full code for `por_Latn`, `por`, `pt` or `pt-BR`, in any letter case."""
    spelling = re.sub(r"_[a-z]{2}$", "", name.strip().lower().replace("-", "_"))
    if spelling not in _spellings():
        hint = suggest(spelling, _spellings().values())
        raise UserError(f"Unknown language '{name}'. Give a code such as por_Latn, por or pt. {hint}".strip())
    return _spellings()[spelling]
