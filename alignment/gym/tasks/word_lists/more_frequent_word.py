"""Say which of two words a list has more often. A guess is right half of the time."""

from dataclasses import replace

import regex

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask, require
from llm_foundry.alignment.gym.making.word_lists import word_list
from llm_foundry.alignment.gym.parsing.replies import Reply
from llm_foundry.alignment.gym.verifiers.choice import Choice


class Comparison(Choice):
    def chance(self) -> float:
        return 0.5  # the options are all of the list's words, and the question names two

    def checks(self, reply: Reply) -> dict[str, bool]:
        """In "A appears more often than B", B is no second guess."""
        loser = reply.language["tasks.more_frequent_word.loser"]
        return super().checks(replace(reply, text=regex.sub(loser, "", reply.text, flags=regex.IGNORECASE)))


VERIFIER = Comparison


def generate(draw: Draw) -> Problem:
    listed = word_list(draw)
    a, b = draw.rng.sample(sorted(set(listed)), 2)
    require(listed.count(a) != listed.count(b))
    return ask(Comparison.among(max(a, b, key=listed.count), listed), words=listed, a=a, b=b)
