"""Requests and replies of the chat completions API, and of the completions API for a prompt of token ids."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from llm_foundry.shared.chats.reasoning import THINK_CLOSE, THINK_OPEN
from llm_foundry.shared.serving.dialects import Dialect
from llm_foundry.shared.serving.options import SamplingParams

Messages = list[dict[str, Any]]

_STOP_REASONS = ("stop", "eos", "eos_token", "end_turn", "stop_sequence")


class ServerError(Exception):
    """A failed attempt at a request. `status` is HTTP's, or 0 if no usable answer came."""

    def __init__(self, message: str, status: int = 0, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


class ServerUnreachable(ServerError):
    """No connection was made, so the request is not to blame."""


class TokenPrompt(NamedTuple):
    """Token ids that a model continues as they are, without its chat template."""

    ids: list[int]
    stop_ids: list[int]


@dataclass(frozen=True)
class ChatRequest:
    """One chat completion request, independent of the server's dialect."""

    messages: Messages
    sampling: SamplingParams
    """With this request's own seed."""
    stop: list[str] | None = None
    schema: dict[str, Any] | None = None
    prompt: TokenPrompt | None = None
    """In place of the messages."""


@dataclass(frozen=True)
class ChatReply:
    """One chat completion, with its reasoning apart from its text."""

    text: str
    reasoning: str
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    sampling: dict[str, Any]
    """What the server was told, which is less than what was asked for if it lacks a setting."""

    @property
    def rejection_reason(self) -> str | None:
        """Return the reason for which this must not pass as a whole answer."""
        if self.finish_reason == "length":
            return "cut_off"
        if self.finish_reason not in _STOP_REASONS:
            return "content_filter" if self.finish_reason == "content_filter" else "not_an_answer"
        return None if self.text else "empty"


def get_sent_params(dialect: Dialect, sampling: SamplingParams) -> dict[str, Any]:
    names = ["temperature", "top_p", "max_new_tokens", "seed"]
    names += [] if dialect.family == "openai" else ["top_k", "repetition_penalty", "thinking"]
    given = {name: value for name in names if (value := getattr(sampling, name)) is not None}
    return _drop_nulls(given | (sampling.extra_body or {}))


def build_request_body(request: ChatRequest, dialect: Dialect) -> dict[str, Any]:
    sampling = request.sampling
    body: dict[str, Any] = {"messages": request.messages, dialect.limit_field: sampling.max_new_tokens}
    if request.prompt:
        body |= {"messages": None, "prompt": request.prompt.ids}
        if dialect.family != "openai":
            body |= {"stop_token_ids": request.prompt.stop_ids, "skip_special_tokens": False}
    body |= {"stop": request.stop, "temperature": sampling.temperature, "top_p": sampling.top_p, "seed": sampling.seed}
    more = {"top_k": sampling.top_k, "repetition_penalty": sampling.repetition_penalty}
    if dialect.family == "vllm":
        body |= more
    elif dialect.family == "sglang":  # which refuses 0, and without the field takes the model's own top-k
        body |= more | {"top_k": sampling.top_k or -1}
    elif dialect.family == "transformers":  # which ignores a temperature unless it is told to sample
        body["generation_config"] = json.dumps(more | {"do_sample": sampling.temperature > 0})
    if dialect.family != "openai" and sampling.thinking is not None and not request.prompt:
        body["chat_template_kwargs"] = {"enable_thinking": sampling.thinking}
    if request.schema is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": request.schema}}
    return _drop_nulls(body | (sampling.extra_body or {}))


def _drop_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def parse_reply(response: Any, request: ChatRequest, dialect: Dialect, context: int | None) -> ChatReply:
    try:
        choice, usage = response["choices"][0], response.get("usage") or {}
        message = {"content": choice["text"]} if request.prompt else choice["message"]
        text = _extract_text(message.get("content"))
        reasoning = _extract_text(message.get("reasoning") or message.get("reasoning_content"))
        read, written = (int(usage.get(name) or 0) for name in ("prompt_tokens", "completion_tokens"))
    except (LookupError, TypeError, AttributeError, ValueError):
        raise ServerError(f"The answer is no chat completion: {str(response)[:300]}") from None
    finish = str(choice.get("finish_reason") or ("length" if written >= request.sampling.max_new_tokens else "stop"))
    if finish in ("abort", "error"):
        raise ServerError(f"The server gave up on the reply ({finish}).")
    if context and read + written >= context:  # transformers calls that a stop
        finish = "length"
    if not (reasoning or request.prompt):
        reasoning, text = split_reasoning(text, request)
    return ChatReply(text.strip(), reasoning.strip(), finish, read, written, get_sent_params(dialect, request.sampling))


def _extract_text(content: Any) -> str:
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    text: str = content or ""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # JSON can spell half a character


def split_reasoning(text: str, request: ChatRequest) -> tuple[str, str]:
    """Return the reasoning and the answer in a reply that the server did not split."""
    reasoning, closed, answer = text.lstrip().removeprefix(THINK_OPEN).partition(THINK_CLOSE)
    if text.lstrip().startswith(THINK_OPEN):
        return reasoning, answer
    # Some templates write the opening tag themselves, even under --no-thinking. But a reply may only quote the user.
    quotes = any(THINK_CLOSE in str(turn["content"]) for turn in request.messages if turn["role"] == "user")
    opened_by_template = request.sampling.thinking or not quotes
    return (reasoning, answer) if closed and opened_by_template and THINK_OPEN not in reasoning else ("", text)
