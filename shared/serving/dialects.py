"""How servers differ in the fields of a chat request, and what a refusal tells about that.

Top-k, the repetition penalty and the thinking switch are no part of OpenAI's API, and servers spell them differently.
A field that is only spelled otherwise is sent again in that spelling. Dropping any other is the user's decision.
"""

import json
import re
import shlex
from dataclasses import dataclass, replace
from typing import Any, Literal

Family = Literal["vllm", "sglang", "transformers", "llama.cpp", "openai"]

_EXTRA_FIELDS = re.compile(r"top_k|repetition_penalty|chat_template_kwargs")
_BAD_VALUE = re.compile(r"must be|out of range|(less|greater) than")
_UNSUPPORTED = re.compile(r"(?i)unsupported|(not|n't) support|(unknown|unrecognized) (name|param|request)")
_STANDARD_FIELDS = re.compile(r"\b(temperature|top_p|seed|stop|response_format)\b")


@dataclass(frozen=True)
class Dialect:
    """The spelling of a request that one kind of server takes."""

    family: Family = "vllm"
    limit_field: str = "max_tokens"
    """OpenAI has replaced this name, but a server that lacks the new one would ignore the limit."""

    def adapt_to(self, refusal: str) -> "Dialect":
        """Return the dialect that a server's refusal asks for: this one, if no spelling was the reason."""
        if "max_completion_tokens" in refusal and _UNSUPPORTED.search(refusal):
            return replace(self, limit_field="max_completion_tokens")
        if self.family != "vllm" or not _EXTRA_FIELDS.search(refusal):
            return self
        if "top_k must be -1" in refusal:
            return replace(self, family="sglang")
        if "Unexpected fields in the request" in refusal:
            return replace(self, family="transformers")
        return self if _BAD_VALUE.search(refusal) else replace(self, family="openai")


def suggest_extra_body(refusal: str, extra_body: dict[str, Any] | None) -> str:
    """Return the --extra-body that leaves out the fields that a model lacks, as a sentence, or else nothing."""
    names = set(_STANDARD_FIELDS.findall(refusal)) if _UNSUPPORTED.search(refusal) else set()
    if names & {"temperature", "top_p"}:  # a reasoning model refuses both, and names one at a time
        names |= {"temperature", "top_p"}
    if not names:
        return ""
    fields = json.dumps((extra_body or {}) | dict.fromkeys(sorted(names)))
    return f" To go on without {' and '.join(sorted(names))}, give --extra-body {shlex.quote(fields)}"
