"""An agent's prompts and tool descriptions. A language is one TOML file in this folder, or one of the user's."""

import functools
import inspect
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from llm_foundry.shared.utils.config import check_keys, convert, read_config
from llm_foundry.shared.utils.errors import UserError, first_line
from llm_foundry.shared.utils.languages import parse_language
from llm_foundry.synthetic.agents.toolbox import make_tools

FOLDER = Path(__file__).parent
_compile_template = functools.cache(jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True).from_string)
_PER_TASK_VARIABLES = ("task", "error")


@dataclass(frozen=True)
class AgentLanguage:
    """The texts of a language file."""

    code: str
    texts: dict[str, str]
    """By key, such as `decimal_mark` and `prompts.system`."""

    @classmethod
    def load(cls, name: str, own_file: Path | None) -> "AgentLanguage":
        """Read a shipped language, if there is one. The keys of `own_file` replace its keys."""
        code, known = parse_language(name), _read(FOLDER / "eng_Latn.toml")
        shipped = FOLDER / f"{code}.toml"
        if not shipped.exists() and not own_file:
            codes = ", ".join(sorted(path.stem for path in FOLDER.glob("*.toml")))
            raise UserError(f"There are prompts for {codes}. For {code}, translate one and give it as --language-file.")
        texts = (_read(shipped) if shipped.exists() else {}) | (_read(own_file) if own_file else {})
        where = str(own_file or shipped)
        check_keys(texts, known, where)
        if missing := [key for key in known if key not in texts]:
            raise UserError(f"{where} lacks: {', '.join(missing)}.")
        if texts["decimal_mark"] not in (".", ","):
            raise UserError(f"{where}: decimal_mark must be '.' or ','.")
        if not re.fullmatch(r"[a-z-]+", texts["wikipedia_edition"]):
            raise UserError(f"{where}: wikipedia_edition must be a code such as pt.")
        return cls(code, texts)


class AgentPrompts:
    """A language's templates, with what is the same for all tasks filled in."""

    def __init__(self, language: AgentLanguage, groups: list[str], **values: Any) -> None:
        signatures = {"final_answer": "(answer)"}
        signatures |= {name: _format_signature(tool) for name, tool in make_tools(groups, FOLDER, "", "").items()}
        values["tools"] = [
            {"name": name, "signature": name + signature, "description": language.texts[f"tools.{name}"]}
            for name, signature in signatures.items()
        ]
        self._texts, self._values = language.texts, values
        for key in language.texts:
            if (name := key.removeprefix("prompts.")) != key:
                try:
                    tried = self.fill(name, "\0")
                except (jinja2.TemplateError, TypeError) as error:
                    raise UserError(f"--language-file: {key}: {first_line(error)}.") from None
                if not tried:
                    raise UserError(f"--language-file: {key} is empty.")
                if name in _PER_TASK_VARIABLES and "\0" not in tried:
                    raise UserError(f"--language-file: {key} must hold {{{{ {name} }}}}.")

    def fill(self, name: str, value: str = "") -> str:
        """Render a prompt. `value` is the task for `task`, and the error for `error`."""
        values = self._values | ({name: value} if name in _PER_TASK_VARIABLES else {})
        return _compile_template(self._texts[f"prompts.{name}"]).render(values).strip()


def _format_signature(tool: Any) -> str:
    return str(inspect.signature(tool)).removesuffix(" -> None")


def _read(path: Path) -> dict[str, str]:
    flat: dict[str, Any] = {}
    for key, value in read_config(path).items():
        flat |= {f"{key}.{name}": text for name, text in value.items()} if isinstance(value, dict) else {key: value}
    return {key: convert(text, str, f"{path}: {key}") for key, text in flat.items()}
