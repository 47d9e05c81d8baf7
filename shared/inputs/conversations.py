"""The one reader of conversations: rows in OpenAI's, ShareGPT's, Alpaca's, LLaMA-Factory's and TRL's forms.

A chat becomes `messages`, and a preference pair `prompt`, `chosen` and `rejected`, each a list of messages. `tools` and
`chat_template_kwargs` become objects, and all other fields stay. Reading the result again changes nothing.

A system message wins over the `system` field. A blank line separates Alpaca's instruction from its input. An opening
answer is a greeting, which is trained on only if a system message precedes it.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from llm_foundry.shared.inputs import messages as turns
from llm_foundry.shared.inputs.messages import Messages, is_false, mask_answers, read_messages
from llm_foundry.shared.inputs.rows import Row, UnparsedRow, normalize_key
from llm_foundry.shared.inputs.tool_calls import parse_json, read_tools
from llm_foundry.shared.utils.errors import BadChat

Fields = dict[str, Any]

SIDES = ("chosen", "rejected")
_CHAT_KEYS = ("messages", "conversations", "conversation")
_SIDE_KEYS = [SIDES, ("chosen_messages", "rejected_messages"), ("preferred_output", "non_preferred_output")]
_ANSWER_KEYS = [("prompt", "completion"), ("instruction", "output")]
_WITH_TURNS = (*_CHAT_KEYS, "prompt", "completion", *(key for keys in _SIDE_KEYS for key in keys))
NESTED_KEYS = (*_WITH_TURNS, "input", "tools", "functions", "chat_template_kwargs")
_ROW_KEYS = (*NESTED_KEYS, "history", "instruction", "output", "system", "margin")
_LIKE_TURNS = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|from|value|messages)["']\s*:""", re.IGNORECASE)
_TURN_KEYS = [re.compile(rf"""(?i)["']({keys})["']\s*:""") for keys in ("role|from", "content|value|tool_calls")]
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")  # in the transcripts of Anthropic's HH-RLHF


def normalize_keys(fields: Fields) -> Fields:
    return turns.normalize_keys(fields, _ROW_KEYS)


def parse_turn_cells(row: Row) -> Row:
    """Parse the cells of a table that hold turns as JSON, which must not be trained on as text."""
    line, cells = row
    if isinstance(cells, UnparsedRow):
        return row
    for name, cell in cells.items():
        if normalize_key(name) in _WITH_TURNS and _is_turn_list(cell):
            try:
                cells[name] = json.loads(cell)
            except (ValueError, RecursionError):
                return line, UnparsedRow(cell, f"the turns in '{name}' are not JSON (save the data as JSON lines)")
    return row


def _is_turn_list(value: Any) -> bool:
    """Tell the text of a list of turns from an answer such as [{"role": "CEO"}], which has no speaker or no content."""
    is_list = isinstance(value, str) and value.lstrip().startswith("[") and _LIKE_TURNS.match(value)
    return bool(is_list) and all(key.search(value) for key in _TURN_KEYS)


def fields_error(fields: Fields, wanted: str) -> BadChat:
    return BadChat("wrong_fields", f"it needs {wanted}, and has {', '.join(list(fields)[:20]) or 'no field'}")


# Which form a row has


def _find_key(fields: Fields, keys: Sequence[str]) -> str | None:
    return next((key for key in keys if fields.get(key) is not None), None)


def _find_sides(fields: Fields) -> tuple[str, str] | None:
    return next((keys for keys in _SIDE_KEYS if all(fields.get(key) is not None for key in keys)), None)


def is_conversation(fields: Fields, has_text: bool = False) -> bool:
    """Tell whether a row is a chat or a pair. Beside a text, `messages` that are no list are just a column."""
    if key := _find_key(fields, _CHAT_KEYS[:2] if has_text else _CHAT_KEYS):
        return isinstance(fields[key], list) or not has_text
    if isinstance(fields.get("instruction"), str) and isinstance(fields.get("output"), str | int | float):
        return True
    has_completion = fields.get("prompt") is not None and fields.get("completion") is not None
    return not has_text and (has_completion or _find_sides(fields) is not None)


def read_conversation(fields: Fields, masks_prompt: bool = True) -> Fields:
    """Return a row as a pair if it is one and nothing else, or else as a chat."""
    if not _find_sides(fields):
        return read_chat(fields, masks_prompt)
    has_answer = any(fields.get(question) and fields.get(answer) for question, answer in _ANSWER_KEYS)
    chat = read_chat(fields, masks_prompt) if has_answer or _find_key(fields, _CHAT_KEYS) else None
    return chat if chat and chat["messages"][-1]["role"] == "assistant" else read_pair(fields)


def has_prompt_form(fields: Fields) -> bool:
    """Tell whether a row has only TRL's `prompt`, `completion`, `chosen` and `rejected`, which may be plain text."""
    return bool(fields.keys() & {"prompt", "chosen"}) and not _find_key(fields, [*_CHAT_KEYS, "instruction"])


def list_chats(fields: Fields, masks_prompt: bool = True) -> list[Fields]:
    """Return what `read_conversation` gave as chats: itself, or each side of a pair after its prompt."""
    if "messages" in fields:
        return [fields]
    prompt = mask_answers(fields["prompt"]) if masks_prompt else fields["prompt"]
    return [fields | {"messages": prompt + fields[side]} for side in SIDES]


def refuse_pair(fields: Fields) -> None:
    if "messages" not in fields:
        raise BadChat("wrong_fields", "it is a preference pair, which alignment/dpo.py and reward.py read")


# Chats


def read_chat(fields: Fields, masks_prompt: bool = True) -> Fields:
    """Return a row's fields with `messages` first. `masks_prompt` leaves the answers inside a `prompt` untrained."""
    rest = _read_context(fields)
    if key := _find_key(rest, _CHAT_KEYS):
        messages = _read_turns(rest.pop(key), None, rest)
    elif isinstance(rest.get("instruction"), str) and rest.get("output") is not None:
        answer = {"role": "assistant", "content": rest.pop("output")}  # even if it is JSON that looks like turns
        messages = _pop_instruction(rest) + read_messages([answer], [])
    elif rest.get("prompt") is not None and rest.get("completion") is not None:
        prompt = _read_turns(rest.pop("prompt"), "user", rest)
        completion = _read_turns(rest.pop("completion"), "assistant", rest)
        messages = (mask_answers(prompt) if masks_prompt else prompt) + completion
    else:
        raise fields_error(fields, "messages, conversations, instruction and output, or prompt and completion")
    # KTO's unwanted answer. A label of 0 is more often a class.
    if is_false(rest.get("kto_tag")) or str(rest.get("label")).lower() == "false":
        messages = messages[:-1] + mask_answers(messages[-1:])
    rest.pop("messages", None)
    return {"messages": _pop_system(rest, messages)} | rest


def read_prompt(fields: Fields) -> Fields:
    """Return a row as the chat that a model is to answer: its prompt, or its messages without their last answer."""
    rest = _read_context(fields)
    if (messages := _pop_prompt(rest)) is None:
        raise fields_error(fields, "prompt or messages")
    return rest | {"messages": _pop_system(rest, messages)}


def check_chat(chat: Fields) -> None:
    """Refuse a chat that is not fit to train on."""
    for kind in ("image", "video", "audio"):
        # LLaVA's form has one `image`. Without its placeholder, such a column may be a mere thumbnail.
        is_placed = chat.get(kind) and any(f"<{kind}>" in message["content"] for message in chat["messages"])
        if is_placed or any(each.get(f"{kind}s") not in (None, "", "[]", []) for each in (chat, *chat["messages"])):
            raise BadChat("wrong_fields", f"it has {kind}s, and only text can be trained on")
    turns.check_turns(chat["messages"])


def get_first_question(messages: Messages) -> str:
    return str(next((message["content"] for message in messages if message["role"] == "user"), ""))


def _read_context(fields: Fields) -> Fields:
    """Return a copy of a row with what a chat template reads beside the messages."""
    rest = dict(fields)
    tools = [tool for key in ("tools", "functions") for tool in read_tools(rest.pop(key, None))]
    kwargs = parse_json(rest.pop("chat_template_kwargs", None), "its chat_template_kwargs") or {}
    if not isinstance(kwargs, dict):
        raise BadChat("wrong_fields", "its chat_template_kwargs are no object")
    kwargs = {key: value for key, value in kwargs.items() if value is not None}
    return rest | ({"tools": tools} if tools else {}) | ({"chat_template_kwargs": kwargs} if kwargs else {})


def _read_turns(value: Any, role: str | None, context: Fields) -> Messages:
    """Take a list of messages, or its JSON text. With a role, also take one message, or the text of one."""
    if isinstance(value, str) and (role is None or _is_turn_list(value) or _is_turn(value)):
        value = parse_json(value, "its messages")
    if role and not isinstance(value, list):
        value = [value if isinstance(value, dict) else {"role": role, "content": value}]
    return read_messages(value, context.get("tools", []))


def _is_turn(text: str) -> bool:
    """Tell the JSON text of one message from an answer that is JSON."""
    try:
        turn = json.loads(text) if _LIKE_TURNS.match(text) else {}
    except (ValueError, RecursionError):
        return False
    return isinstance(turn, dict) and turn.get("role", turn.get("from")) in ("assistant", "gpt", "function_call")


def _pop_instruction(rest: Fields) -> Messages:
    """Take Alpaca's history and question out of a row."""
    given = rest.pop("input", None)
    if not isinstance(given, str):
        given = "" if given in (None, [], {}) else json.dumps(given, ensure_ascii=False)
    return _pop_history(rest, "\n\n".join(filter(None, (rest.pop("instruction"), given))))


def _pop_history(rest: Fields, question: str) -> Messages:
    history = parse_json(rest.pop("history", None), "its history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadChat("wrong_fields", "its history is not a list of questions with their answers")
    texts = [*(text for pair in history for text in pair), question]
    return read_messages([{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)], [])


def _pop_prompt(rest: Fields) -> Messages | None:
    if rest.get("prompt") not in (None, "", []):
        return _read_turns(rest.pop("prompt"), "user", rest)
    if key := _find_key(rest, _CHAT_KEYS):
        messages = _read_turns(rest.pop(key), None, rest)
        return messages[:-1] if len(messages) > 1 and messages[-1]["role"] == "assistant" else messages
    return _pop_instruction(rest) if isinstance(rest.get("instruction"), str) else None


def _pop_system(rest: Fields, messages: Messages) -> Messages:
    system = rest.get("system")
    if isinstance(system, str | list) and system and str(system).strip() and messages[0]["role"] != "system":
        return read_messages([{"role": "system", "content": rest.pop("system")}], []) + messages
    return messages


# Pairs


def read_pair(fields: Fields) -> Fields:
    """Return a row's fields with `prompt`, `chosen` and `rejected` first."""
    if (keys := _find_sides(fields)) is None:
        raise fields_error(fields, "chosen and rejected")
    if keys == _SIDE_KEYS[2] and isinstance(request := parse_json(fields.get("input"), "its input"), dict):
        fields = {key: value for key, value in fields.items() if key != "input"} | request  # OpenAI's
    rest = _read_context(fields)
    sides = [_read_side(rest.pop(key), rest) for key in keys]
    if all(side[0]["role"] != "assistant" for side in sides):
        prompt, sides = _split_shared_start(sides)
    else:
        prompt = _pop_pair_prompt(rest)
    pair = {"prompt": _pop_system(rest, prompt), **dict(zip(SIDES, sides, strict=True))}
    return pair | {key: value for key, value in rest.items() if key not in (*pair, *_CHAT_KEYS)}


def _pop_pair_prompt(rest: Fields) -> Messages:
    """Take the prompt out of a pair whose sides are answers. A lone question may have its history in another field."""
    if (prompt := _pop_prompt(rest)) is None:
        if (key := next((key for key in ("question", "input") if rest.get(key)), None)) is None:
            raise BadChat("no_prompt", "it has no prompt. For plain text with a shared beginning, give --plain")
        prompt = _read_turns(rest.pop(key), "user", rest)
    if [message["role"] for message in prompt] != ["user"]:
        return prompt
    if str(rest.get("history")).startswith("[["):  # a list of pairs or its JSON text, unlike SHP's text of a post
        return _pop_history(rest, prompt[0]["content"])
    listed = rest.get(_find_key(rest, _CHAT_KEYS) or "messages")
    whole = _pop_prompt(rest) if listed and (isinstance(listed, list) or _is_turn_list(listed)) else None
    return whole if whole and whole[-1]["content"] == prompt[0]["content"] else prompt


def _read_side(value: Any, context: Fields) -> Messages:
    if isinstance(value, str) and value.startswith("\n\nHuman:"):
        _, *pieces = _SPEAKER.split(value)
        value = [{"role": role, "content": text} for role, text in zip(pieces[::2], pieces[1::2], strict=True)]
    return _read_turns(value, "assistant", context)


def _split_shared_start(sides: list[Messages]) -> tuple[Messages, list[Messages]]:
    """Take two whole conversations apart into their prompt and their answers."""
    start = min(count_common_prefix(*map(mask_answers, sides)), len(sides[0]) - 1, len(sides[1]) - 1)
    while start and sides[0][start - 1]["role"] == "assistant":
        start -= 1
    if not start or any(side[start]["role"] != "assistant" for side in sides):
        raise BadChat("different_prompts", "chosen and rejected do not answer the same prompt")
    return sides[0][:start], [side[start:] for side in sides]


def count_common_prefix(*rows: Sequence[Any]) -> int:
    places = (place for place, items in enumerate(zip(*rows, strict=False)) if any(item != items[0] for item in items))
    return next(places, min(map(len, rows)))
