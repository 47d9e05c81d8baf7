"""A model's reply as a turn of the trace."""

import argparse
import textwrap
from typing import NamedTuple

from llm_foundry.shared.chats.reasoning import RESPONSE_CLOSE, RESPONSE_OPEN, THINK_CLOSE, THINK_OPEN


class Tags(NamedTuple):
    """What stands around a block of code."""

    open: str
    close: str

    def stop_strings(self) -> list[str]:
        """Markdown's closing fence would also match the opening one."""
        return [RESPONSE_OPEN] + [self.close] * (self.close not in self.open)


MARKDOWN = Tags("```python", "```")


def code_tags(text: str) -> Tags:
    if text == "markdown":
        return MARKDOWN
    if len(words := text.split()) != 2:
        raise argparse.ArgumentTypeError(f"'{text}' is neither markdown nor two tags, such as '<code> </code>'")
    return Tags(*words)


def action_in(reply: str, tags: Tags) -> tuple[str, str | None]:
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


def block(code: str, tags: Tags) -> str:
    return f"{tags.open}\n{code}\n{tags.close}"


def has_stray_think_tag(reasoning: str, text: str) -> bool:
    return any(tag in part for tag in (THINK_OPEN, THINK_CLOSE) for part in (reasoning, text))


def tool_response(observation: str) -> str:
    return f"{RESPONSE_OPEN}\n{observation}\n{RESPONSE_CLOSE}"
