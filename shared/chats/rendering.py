"""A chat template as a model meets it: the prompt for each answer, and the completion that the model writes after it.

A template is written for prompts, so its text of a whole conversation is often not what a model reads and writes. It
drops earlier reasoning, ends only the last answer with the stop token, or opens a thought in the prompt alone. So each
answer is rendered after its own prompt. What a template is like is found by rendering samples, never by its name.

Text between the prompt and a {% generation %} block counts as prompt. Reasoning that a template strips even from the
last answer, as DeepSeek-R1's does, is put back between its tags. An answer without reasoning teaches Qwen3 to write an
empty thought, and a model whose prompt always opens one to close it at once. A `developer` message becomes a system
message where that role is unknown.

A template is refused if it ends an answer without a special token, if its generation prompt is not how it begins an
answer, or if it takes no plain text as content.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from llm_foundry.shared.chats.control_tokens import compile_alternatives
from llm_foundry.shared.chats.reasoning import THINK_CLOSE, THINK_OPEN, split_reasoning
from llm_foundry.shared.chats.templates import removes_reasoning
from llm_foundry.shared.inputs.conversations import count_common_prefix
from llm_foundry.shared.inputs.messages import Message, Messages
from llm_foundry.shared.utils.errors import BadChat, first_line
from llm_foundry.shared.utils.logs import log

Context = dict[str, Any]
"""A template's other variables: `tools`, and a record's `chat_template_kwargs`."""

# What opens and closes a thought, for templates that strip thoughts and never write one. The second is Gemma's.
THOUGHT_TAGS = [(f"{THINK_OPEN}\n", f"\n{THINK_CLOSE}\n\n"), ("<|channel>thought\n", "\n<channel|>")]
_ANY_THOUGHT_TAG = compile_alternatives([tag.strip() for tags in THOUGHT_TAGS for tag in tags])

_TEXT, _THOUGHT, _END = "SampleText", "SampleThought", "SampleEnd"
_QUESTION, _ANSWER = {"role": "user", "content": "Sample question"}, {"role": "assistant", "content": _TEXT}
_CALL = {"id": "call00000", "type": "function", "function": {"name": "sample", "arguments": {"key": _TEXT}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


class DroppedField(Exception):
    """A template has no place for the field that this names."""


@dataclass(frozen=True, eq=False)
class ChatTemplate:
    """A Jinja chat template, with what it needs to know of its tokenizer. Its methods raise `BadChat`."""

    source: str = field(repr=False)
    named_tokens: dict[str, str]
    """Such as bos_token."""
    special_tokens: list[str] = field(repr=False)
    control_tokens: list[str] = field(repr=False)
    """The special tokens, and the added tags, of which any may end an answer."""

    def render(self, messages: Messages, context: Context, prompt: bool = False) -> str:
        return self._render(messages, context, prompt)[0]

    def _render(self, messages: Messages, context: Context, prompt: bool = False) -> tuple[str, list[tuple[int, int]]]:
        """Return the text, and the places of its generation blocks."""
        from transformers.utils.chat_template_utils import render_jinja_template

        settings = {"chat_template": self.source, "add_generation_prompt": prompt}
        settings["return_assistant_tokens_mask"] = self._has_blocks and not prompt
        alias = {"thinking": context["enable_thinking"]} if "enable_thinking" in context else {}  # DeepSeek's name
        try:
            (text,), blocks = render_jinja_template([messages], **self.named_tokens | alias | context | settings)
        except Exception as error:  # a template is a program, and may raise anything
            raise BadChat("template_error", first_line(error)) from None
        return text, blocks[0] if blocks else []

    def _try(self, messages: Messages, context: Context | None = None, prompt: bool = False) -> str:
        try:
            return self.render(messages, context or {}, prompt)
        except BadChat:
            return ""

    @cached_property
    def _has_blocks(self) -> bool:
        return bool(re.search(r"\{%-?\s*generation\s*-?%\}", self.source))

    # Messages in the template's own spelling

    def adapt(self, messages: Messages) -> Messages:
        adapted: Messages = []
        open_calls: list[dict[str, Any]] = []
        for number, message in enumerate(messages):
            if message["role"] == "assistant":
                message = self._adapt_answer(message, number)
                open_calls = list(message.get("tool_calls", []))
            elif message["role"] == "tool" and open_calls:  # a result without an id answers the next call
                call = next((each for each in open_calls if each["id"] == message.get("tool_call_id")), open_calls[0])
                message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
                open_calls.remove(call)
            elif message["role"] == "developer" and not self._knows_developer:
                message = message | {"role": "system"}
            adapted.append(message)
        return adapted

    def _adapt_answer(self, answer: Message, number: int) -> Message:
        answer = dict(answer)
        thought = answer.pop("reasoning_content", "")
        if not thought and self._wants_reasoning_field:
            thought, answer["content"] = split_reasoning(answer["content"])
        if thought and not removes_reasoning(self.source):
            answer |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought)
        if calls := answer.get("tool_calls"):
            # Mistral's templates take only ids of nine letters and digits.
            answer["tool_calls"] = [self._adapt_call(call, f"c{number:04}{n:04}") for n, call in enumerate(calls)]
        return answer

    def _adapt_call(self, call: dict[str, Any], default_id: str) -> dict[str, Any]:
        function = call["function"]
        if self._wants_arguments_as_text:
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return {"id": default_id} | call | {"function": function}

    @cached_property
    def _knows_developer(self) -> bool:
        return _TEXT in self._try([{"role": "developer", "content": _TEXT}, _QUESTION])

    @cached_property
    def _wants_arguments_as_text(self) -> bool:
        text = self._try([_QUESTION, _CALLING])
        return _TEXT not in text or str({"key": _TEXT}) in text

    @cached_property
    def _wants_reasoning_field(self) -> bool:
        """Tell whether a thought at the start of `content` must move to its field, to get the template's own form."""
        context, inline = {"enable_thinking": True}, _THOUGHT.join(THOUGHT_TAGS[0]) + _TEXT
        text = self._try([_QUESTION, _ANSWER | {"reasoning_content": _THOUGHT, "thinking": _THOUGHT}], context)
        if _THOUGHT not in text:
            return self._thought_tags is not None and not removes_reasoning(self.source)
        is_same = text == self._try([_QUESTION, _ANSWER | {"content": inline}], context)
        return not is_same or THINK_CLOSE in self.special_tokens  # which in a message would stay text

    # Reasoning

    @cached_property
    def _thought_tags(self) -> tuple[str, str] | None:
        return next((tags for tags in THOUGHT_TAGS if any(tag.strip() in self.source for tag in tags)), None)

    def _opens_thought(self, prompt: str) -> bool:
        return self._thought_tags is not None and prompt[-99:].rstrip().endswith(self._thought_tags[0].strip())

    def choose_mode(self, answers: Messages, context: Context) -> Context:
        """Add the switch for thinking under which a model gives these answers, unless that is the default."""
        thinks, all_think = (test(map(_has_reasoning, answers)) for test in (any, all))
        if context.keys() & {"enable_thinking", "thinking"} or not (self._needs_switch[thinks] or thinks != all_think):
            return context
        if self._needs_switch[thinks]:
            _report_mode(thinks)
        return context | {"enable_thinking": thinks}

    @cached_property
    def _needs_switch(self) -> dict[bool, bool]:
        default = self._try([_QUESTION], prompt=True)
        on, off = (self._try([_QUESTION], {"enable_thinking": value}, prompt=True) for value in (True, False))
        return {True: on not in (default, ""), False: off not in (default, "") and self._opens_thought(default)}

    # One answer

    def split_answer(self, history: Messages, answer: Message, context: Context) -> tuple[str, str]:
        """Return an answer's prompt, and what a model writes after it, through the token at which it stops."""
        context = self.choose_mode([answer], context)
        prompt = self.render(history, context, prompt=True)
        text, blocks = self._render([*history, answer], context)
        if text.startswith(prompt):
            # What a template puts before its generation block, such as an empty thought, counts as prompt.
            before = text[len(prompt) : next((start for start, end in blocks if end > len(prompt)), 0)]
            prompt += before.rstrip(" ") if before.strip() else ""  # a space goes with the next word's token
            completion = text[len(prompt) :]
        else:
            completion = self._find_completion(history, answer, context)
        dropped = self.find_dropped_reasoning(history, answer, context, text)
        completion = self._complete_thought(prompt, completion, answer, dropped)
        if "".join(split_reasoning(answer["content"])[1].split()) not in "".join(completion.split()):
            raise BadChat("template_error", "the template leaves out a part of an answer")
        return prompt, self._end_completion(completion, answer)

    def _find_completion(self, history: Messages, answer: Message, context: Context) -> str:
        """Return an answer's text, where the template renders what precedes it otherwise than in a prompt."""
        history = [*history[:-1], history[-1] | {"content": history[-1]["content"] + _END}]
        opening = self.render(history, context, prompt=True).rpartition(_END)[2]
        turn = self.render([*history, answer], context).rpartition(_END)[2]
        shared = count_common_prefix(opening, turn)
        if shared < len(opening):
            shared = len(re.sub(r"<[^<>]*\Z", "", opening[:shared]))  # two different tags begin alike
        if _ANY_THOUGHT_TAG.sub("", opening[shared:]).strip():
            raise BadChat("unclear_turns", "the prompt for an answer is not how the whole conversation begins")
        return turn[shared:]

    def find_dropped_reasoning(self, history: Messages, answer: Message, context: Context, text: str) -> str:
        """Return an answer's reasoning if `text`, the conversation through that answer, lacks it."""
        thought: str = answer.get("reasoning_content", "")
        without = {key: value for key, value in answer.items() if key in ("role", "content", "tool_calls")}
        return thought if thought and text == self._try([*history, without], context) else ""

    def _complete_thought(self, prompt: str, completion: str, answer: Message, dropped: str) -> str:
        """Put back the reasoning that the template has dropped, and close a thought that the prompt has opened."""
        if self._thought_tags is None:
            if dropped:
                raise DroppedField("reasoning_content")
            return completion
        opening, closing = self._thought_tags
        if self._opens_thought(prompt):
            if not dropped and "reasoning_content" in answer:  # a template may open it a second time
                completion = completion.split(opening, 1)[-1]
            is_closed = completion.startswith(closing.strip()) or (not dropped and closing.strip() in completion)
            return dropped.strip() + ("" if is_closed else closing) + completion
        if _has_reasoning(answer) and prompt[-99:].rstrip().endswith(closing.strip()):
            raise BadChat("template_error", "it has reasoning, and its chat_template_kwargs turn thinking off")
        return opening + dropped.strip() + closing + completion if dropped else completion

    # The end of an answer

    @cached_property
    def _next_token(self) -> re.Pattern[str]:
        return re.compile(rf"\s*({compile_alternatives(self.control_tokens).pattern})")

    def _list_leading_tokens(self, text: str) -> list[str]:
        found = self._next_token.match(text)
        return [found[1], *self._list_leading_tokens(text[found.end() :])] if found else []

    @cached_property
    def _closing_token(self) -> str | None:
        """The token with which the template ends a plain answer. GLM's has none: a model stops at the next role's."""
        last = self._list_leading_tokens(self.render([_QUESTION, _ANSWER], {}).partition(_TEXT)[2])
        earlier = self._list_leading_tokens(self._try([_QUESTION, _ANSWER, _QUESTION]).partition(_TEXT)[2])
        # Several tokens may end every answer. Others end only a whole text, or are a prompt that is always written.
        closing = last[: count_common_prefix(last, earlier)] or last[:1]
        if (eos := self.named_tokens.get("eos_token")) in closing:
            return eos
        always_prompts = self._try([_QUESTION]) == self._try([_QUESTION], prompt=True)
        return closing[0 if always_prompts else -1] if closing else None

    @cached_property
    def _next_turn(self) -> dict[bool, str]:
        """How the turn after an answer begins, through its first token, by whether the answer calls a tool."""
        result, starts = {"role": "tool", "content": "Sample result"}, {}
        for calls, turns in ((False, [_ANSWER, _QUESTION]), (True, [_CALLING, result])):
            messages = self.adapt([_QUESTION, *turns])
            end = self._try(messages[:2]).rpartition(_TEXT)[2].rstrip()
            found = self._next_token.match(self._try(messages).rpartition(_TEXT)[2].removeprefix(end))
            starts[calls] = found[0] if found else ""
        return starts

    def _end_completion(self, completion: str, answer: Message) -> str:
        if self._closing_token is None:
            if following := self._next_turn[bool(answer.get("tool_calls"))]:
                return completion.rstrip() + following
        elif self._closing_token in completion:
            return "".join(completion.rpartition(self._closing_token)[:2])
        elif completion.rstrip().endswith(tuple(self.control_tokens)):  # a tool call may have a stop token of its own
            return completion.rstrip()
        raise BadChat("unclear_turns", "an answer ends with no special token, so a model would not learn to stop")

    def find_stop_tokens(self) -> list[str]:
        """Return the token that ends a plain answer, and any other that ends a tool call."""
        samples, context = self.adapt([_ANSWER, _CALLING]), {"enable_thinking": False}
        if self._try([_QUESTION], prompt=True).count(_QUESTION["content"]) != 1:
            self.render([_QUESTION, _ANSWER], {})  # for its own error
            raise BadChat("template_error", "it does not take messages whose content is text")
        completions = [self.split_answer([_QUESTION], samples[0], context)[1]]
        if completions[0].partition(_TEXT)[0].strip().lower().endswith(("assistant", "assistant:")):
            raise BadChat("unclear_turns", "the template gives no prompt that ends where an answer starts")
        if _TEXT in self._try([_QUESTION, samples[1]]):
            with suppress(BadChat):
                completions.append(self.split_answer([_QUESTION], samples[1], context)[1])
        ends = (max(filter(completion.endswith, self.control_tokens), key=len) for completion in completions)
        return list(dict.fromkeys(ends))


def _has_reasoning(answer: Message) -> bool:
    return bool(answer.get("reasoning_content") or split_reasoning(answer["content"])[0])


@cache
def _report_mode(thinks: bool) -> None:
    log.info(
        f"Answers {'with' if thinks else 'without'} reasoning are trained with thinking turned "
        f"{'on' if thinks else 'off'}. To get such answers, generate with enable_thinking={thinks}."
    )
