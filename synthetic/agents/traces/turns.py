"""Parsing and formatting of a trace's turns: thoughts, code blocks and tool responses."""

import argparse
import textwrap
from typing import NamedTuple

from llm_foundry.shared.chats.reasoning import RESPONSE_CLOSE, RESPONSE_OPEN, THINK_CLOSE, THINK_OPEN


class CodeTags(NamedTuple):
    """The tags around a block of code."""

    open: str
    close: str

    def get_stop_strings(self) -> list[str]:
        """Return the stop strings. Markdown's closing fence is none, as it would match the opening one."""
        return [RESPONSE_OPEN] + [self.close] * (self.close not in self.open)


MARKDOWN = CodeTags("```python", "```")


def code_tags(text: str) -> CodeTags:
    if text == "markdown":
        return MARKDOWN
    if len(words := text.split()) != 2:
        raise argparse.ArgumentTypeError(f"'{text}' is neither markdown nor two tags, such as '<code> </code>'")
    return CodeTags(*words)


def parse_action(reply: str, tags: CodeTags) -> tuple[str, str | None]:
    """Return a reply's thought and its first block of code, if it has one.

    What follows that block was written before the code ran, so any result in it is made up. A stop string leaves the
    block without its closing tag. A model that falls back on Markdown is understood too.
    """
    reply = reply.partition(RESPONSE_OPEN)[0]
    for opening, closing in (tags, MARKDOWN, ("```py\n", "```")):
        thought, found, rest = reply.partition(opening)
        if found and opening == tags.open != tags.close:  # a thought may speak of the tag before it uses it
            more, again, last = rest.partition(closing)[0].rpartition(f"\n{opening}")
            thought, rest = (thought + found + more, last) if again else (thought, rest)
        if found and (code := textwrap.dedent(rest.partition(closing)[0]).strip()):
            return thought.strip(), code
    return reply.strip(), None


def format_code_block(code: str, tags: CodeTags) -> str:
    return f"{tags.open}\n{code}\n{tags.close}"


def has_stray_think_tag(reasoning: str, text: str) -> bool:
    return any(tag in part for tag in (THINK_OPEN, THINK_CLOSE) for part in (reasoning, text))


def format_tool_response(observation: str) -> str:
    return f"{RESPONSE_OPEN}\n{observation}\n{RESPONSE_CLOSE}"
