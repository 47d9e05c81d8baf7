"""Ollama's Modelfile. Ollama takes a Go template, which is put together from what the Jinja one renders."""

import json
import re

from jinja2 import TemplateError

from llm_foundry.shared.models.loading import SourceModel
from llm_foundry.shared.utils.logs import log
from llm_foundry.tools.gguf_export.vocabulary import GgufVocabulary

_SAMPLING = {"temperature": "temperature", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "repeat_penalty"}


def is_split_otherwise(source: SourceModel, vocabulary: GgufVocabulary) -> bool:
    """Tell whether Ollama 0.24 would give the model other ids than llama.cpp does."""
    # Ollama's copy of llama.cpp lacks Qwen3.5's pattern, and its own engine has Qwen2's built in for that family.
    pattern = vocabulary.pre_tokenizer
    return pattern == "qwen35" or (source.config.model_type.startswith("qwen") and pattern != "qwen2")


def build_modelfile(name: str, source: SourceModel, vocabulary: GgufVocabulary) -> str:
    """Return the Modelfile for the GGUF file `name` in the same folder."""
    lines = [f'FROM "./{name}"']
    if template := _translate_template(vocabulary) if vocabulary.template else "{{ .Prompt }}":
        lines.append(f'TEMPLATE """{template}"""')
    else:
        log.warning("The chat template is more than a text around each turn. For Ollama, add a TEMPLATE by hand.")
    stops = (vocabulary.backend.decode([number], False) for number in vocabulary.stop_ids)
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if re.fullmatch(r'[^"\s]+', stop)]
    settings = {"repetition_penalty": 1.0} | source.generation  # Ollama's own is 1.1
    lines += [
        f"PARAMETER {theirs} {settings[ours]:g}" for ours, theirs in _SAMPLING.items() if settings.get(ours) is not None
    ]
    return "\n".join(lines) + "\n"


def _translate_template(vocabulary: GgufVocabulary) -> str | None:
    def find_gaps(*roles: str) -> list[str]:
        """Return the texts around the contents of a chat."""
        prompt = vocabulary.render([{"role": role, "content": "SampleText"} for role in roles])
        return prompt.removeprefix(vocabulary.tokenizer.bos_token if vocabulary.adds_bos else "").split("SampleText")

    try:
        start, before_answer, after_answer, end = find_gaps("user", "assistant", "user")
        before_system, after_system, *rest = find_gaps("system", "user", "assistant", "user", "assistant", "user")
    except (TemplateError, ValueError):
        return None
    if rest != [before_answer, after_answer, before_answer, after_answer, end]:
        return None
    return (
        f"{{{{ if .System }}}}{_quote(before_system)}{{{{ .System }}}}{_quote(after_system)}"
        f"{{{{ else }}}}{_quote(start)}{{{{ end }}}}"
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}'
        f"{_quote(before_answer)}{{{{ .Content }}}}{_quote(after_answer)}{{{{ end }}}}{{{{ end }}}}{_quote(end)}"
    )


def _quote(text: str) -> str:
    """Return a Go action that prints the text. It has no quote inside, which could end the Modelfile's string."""
    return '{{ "' + r"\x22".join(json.dumps(part, ensure_ascii=False)[1:-1] for part in text.split('"')) + '" }}'
