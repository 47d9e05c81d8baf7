"""A conversation's messages in one form, from the spellings of OpenAI, ShareGPT, LLaMA-Factory and their kin.

A message has `role` and `content`, which is text. An assistant's may have `reasoning_content`, `tool_calls`, and
`"weight": 0` if it is not to be learnt.

Content is a text, or parts with a `type` and a `text` or `value`. A tool's result may be any JSON value. Reasoning is a
field, a part, or a <think> block that begins the content, whose opening tag may be missing. Calls are `tool_calls`,
`function_call`, a part or a turn of their own, and those that follow an answer directly join it. Results without a
`tool_call_id` answer the calls in order. An answer is not learnt if `masked` is true, or one of the loss keys below is
0, less or false. Any weight above 0 counts as 1.
"""

import json
import re
from collections.abc import Collection
from typing import Any

from llm_foundry.shared.inputs.rows import normalize_key
from llm_foundry.shared.inputs.tool_calls import parse_json, read_calls
from llm_foundry.shared.utils.errors import BadChat

Message = dict[str, Any]
Messages = list[Message]

MAX_MESSAGES = 2000  # a chat template is rendered once for each answer, so the time grows with the square

_CALL = "function_call"  # ShareGPT's role for an assistant's turn whose text is a call
_SPELLINGS = {
    "system": [],
    "developer": [],
    "user": ["human"],
    "assistant": ["gpt", "chatgpt", "model", "bot"],
    "tool": ["observation", "function", "function_response", "tool_response", "ipython", "environment"],
    _CALL: ["tool_call"],
}
_ROLES = {spelling: role for role, others in _SPELLINGS.items() for spelling in (role, *others)}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_LOSS_KEYS = ("weight", "loss_weight", "loss", "loss_mask", "step_loss_mask", "train", "training")
_PART_KINDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "text"}
_PART_KINDS |= {"reasoning": "reasoning", "thinking": "reasoning", "tool_call": "call"}
_PART_KEYS = {"type", "text", "value", "annotations", "cache_control"}
_WRAPPED_RESULT = re.compile(r"(?s)<tool_response>((?:(?!</?tool_response>).)*)</tool_response>")


def normalize_keys(fields: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Respell keys such as `Instruction`, as a spreadsheet's headings have them."""
    usual = {key: normalize_key(key) for key in fields if normalize_key(key) not in fields}
    return {usual[key] if usual.get(key) in known else key: value for key, value in fields.items()}


def is_false(value: Any) -> bool:
    """Tell whether a value is 0 or false, also as a table's text."""
    return str(value).strip().lower() in ("0", "0.0", "false")


def is_trained(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight") != 0)


def mask_answers(messages: Messages) -> Messages:
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def read_messages(turns: Any, tools: list[dict[str, Any]]) -> Messages:
    columns = turns.values() if isinstance(turns, dict) else ()  # as the datasets library stores a Sequence
    if all(isinstance(column, list) for column in columns) and len(set(map(len, columns))) == 1:
        turns = [dict(zip(turns, values, strict=True)) for values in zip(*columns, strict=True)]
    if not isinstance(turns, list) or not turns:
        raise BadChat("wrong_fields", "its messages are not a list of turns")
    messages: Messages = []
    for number, turn in enumerate(turns, 1):
        message = _read_message(turn, f"message {number}", tools)
        is_call_alone = message.keys() - {"weight"} == {"role", "content", "tool_calls"} and not message["content"]
        if is_call_alone and messages and messages[-1]["role"] == "assistant":  # one answer, logged piece by piece
            messages[-1] |= message | {"content": messages[-1]["content"]} | _join_calls(messages[-1], message)
        else:
            messages += _unwrap_results(message) if message["role"] == "tool" else [message]
    return messages


def _unwrap_results(message: Message) -> Messages:
    """Hermes has a turn's results in the tags that a template would put around them once more."""
    results = _WRAPPED_RESULT.findall(message["content"])
    if not results or _WRAPPED_RESULT.sub("", message["content"]).strip():
        return [message]
    return [message | {"content": text.strip()} for text in results]


def _join_calls(first: Message, second: Message) -> Message:
    return {"tool_calls": first.get("tool_calls", []) + second["tool_calls"]}


def _read_message(turn: Any, name: str, tools: list[dict[str, Any]]) -> Message:
    if isinstance(turn, str) and turn.lstrip().startswith("{"):
        turn = parse_json(turn, name)
    if not isinstance(turn, dict):
        raise BadChat("wrong_fields", f"{name} has no role and content")
    turn = normalize_keys(turn, ("role", "content", "from", "value"))
    rest = {key: value for key, value in turn.items() if value is not None}  # a table fills absent keys with null
    spelt = str(rest.pop("role", None) or rest.pop("from", "")).strip().lower()
    if (role := _ROLES.get(spelt)) is None:
        raise BadChat("wrong_roles", f"{name} has the role '{spelt}', which is none of {', '.join(_SPELLINGS)}")
    given = next((rest.pop(key) for key in ("content", "value", "refusal") if key in rest), None)
    parts = _read_call_text(given) if role == _CALL else _read_content(given, role, name)
    thoughts = [rest.pop(key) for key in _REASONING_KEYS if isinstance(rest.get(key), str)]
    thought = next(filter(str.strip, [*thoughts, "".join(parts["reasoning"])]), "")
    listed = [rest.pop("tool_calls", None), rest.pop("function_call", None), *parts["call"]]
    calls = [call for each in listed for call in read_calls(each, tools, f"the tool calls in {name}")]
    if given is None and not (calls or thought or rest.get("function_calls")):
        raise BadChat("wrong_fields", f"the content of {name} is not text")
    message: Message = {"role": "assistant" if role == _CALL else role, "content": "".join(parts["text"])}
    if (thought or calls) and message["role"] != "assistant":
        raise BadChat("wrong_roles", f"{name} has reasoning or tool calls, and is not the assistant's")
    weights = [rest.pop(key) for key in _LOSS_KEYS if key in rest]
    marks = [is_false(weight) or str(weight).startswith("-") for weight in weights] + [rest.pop("masked", None) is True]
    message |= {"reasoning_content": thought} if thought else {}
    message |= {"tool_calls": calls} if calls else {}
    return message | rest | ({"weight": 0} if any(marks) and message["role"] == "assistant" else {})


def _read_content(content: Any, role: str, name: str) -> dict[str, list[Any]]:
    """Sort a message's content into its text, its reasoning and its tool calls."""
    parts: dict[str, list[Any]] = {"text": [], "reasoning": [], "call": []}
    if isinstance(content, str | None):
        return parts | {"text": [content or ""]}
    listed = content if isinstance(content, list) else [content]
    is_typed = all(isinstance(part, dict) and ("type" in part or "text" in part) for part in listed)
    if role == "tool" and not (isinstance(content, list) and is_typed and _are_parts(listed)):
        return parts | {"text": [json.dumps(content, ensure_ascii=False)]}  # the result itself
    if type(content) in (int, float):
        return parts | {"text": [str(content)]}
    if not is_typed:
        raise BadChat("wrong_fields", f"the content of {name} is not text")
    for part in listed:
        spelt = str(part.get("type") or "text")
        value = next((part[key] for key in ("text", "value", spelt) if part.get(key) is not None), None)
        if (kind := _PART_KINDS.get(spelt)) is None or not (kind == "call" or isinstance(value, str)):
            raise BadChat("wrong_fields", f"{name} has a part of type '{spelt}' that is not text")
        parts[kind].append(value)
    return parts


def _are_parts(items: list[dict[str, Any]]) -> bool:
    """Tell a message's parts from a tool's findings, such as {"text": …, "author": …}, whose other keys count too."""
    texts = [item for item in items if _PART_KINDS.get(str(item.get("type") or "text")) == "text"]
    return bool(texts) and all(value is None or key in _PART_KEYS for item in texts for key, value in item.items())


def _read_call_text(text: Any) -> dict[str, list[Any]]:
    """Read a function_call turn: JSON, which may follow reasoning, or stand in tags beside an answer."""
    if not isinstance(text, str):
        return {"text": [], "reasoning": [], "call": [text]}
    thought = ""
    if text.lstrip().startswith("<think>") and "</think>" in text:
        thought, text = text.lstrip().removeprefix("<think>").split("</think>", 1)
    is_json = text.lstrip().startswith(("{", "["))
    pieces = ["", text] if is_json or "<tool_call>" not in text else re.split("</?tool_call>", text)
    return {"text": ["".join(pieces[::2]).strip()], "reasoning": [thought.strip()], "call": pieces[1::2]}


def check_turns(messages: Messages) -> None:
    """Refuse empty turns, and swapped or doubled roles, which would teach a model to speak as the user."""
    if len(messages) > MAX_MESSAGES:
        raise BadChat("too_long", f"it has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}")
    spoken = [message["role"] for message in messages if message["role"] not in ("system", "developer")]
    before = None
    for number, message in enumerate(messages, 1):
        role = message["role"]
        is_swapped = role == "assistant" and before is None and spoken[-1] == "user"  # or else it is a greeting
        is_misplaced = role == before == "assistant" or (role == "tool" and before not in ("assistant", "tool"))
        if is_swapped or is_misplaced:
            place = f"follows the {before}'s" if before else "comes first"
            raise BadChat("wrong_roles", f"message {number} is the {role}'s, and {place}")
        has_calls = message.get("tool_calls") or message.get("function_calls")
        if role in ("user", "assistant") and not message["content"].strip() and not has_calls:
            raise BadChat("empty_turn", f"message {number}, the {role}'s, is empty")
        before = role if role in ("user", "assistant", "tool") else before
