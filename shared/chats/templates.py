"""Our chat templates, and those that a user names."""

from pathlib import Path
from typing import Any

from llm_foundry.shared.config import read_text
from llm_foundry.shared.errors import UserError

_TEMPLATES = Path(__file__).resolve().parent
_THINKING = {"chatml": "as_given", "reasoning": "always", "non-reasoning": "never", "hybrid": "optional"}
TEMPLATE_NAMES = [*_THINKING, "bare"]


def chat_template(name: str) -> str:
    if name == "bare":
        return (_TEMPLATES / "bare.jinja").read_text("utf-8")
    return f"{{%- set thinking = '{_THINKING[name]}' -%}}\n" + (_TEMPLATES / "chatml.jinja").read_text("utf-8")


def own_template(tokenizer: Any) -> str:
    own = tokenizer.chat_template
    return (own.get("default") if isinstance(own, dict) else own) or ""


def read_template(path: Path) -> str:
    """Take a Jinja file, or a tokenizer's folder."""
    from llm_foundry.shared.tokenizer_files import load_tokenizer

    if path.is_dir():
        if not (template := own_template(load_tokenizer(str(path), "--chat-template"))):
            raise UserError(f"--chat-template {path} is a tokenizer without a chat template.")
        return template
    return read_text(path)
