"""Say which of two words a list has more often. A guess is right half of the time."""

from dataclasses import replace

import regex

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask, require
from llm_foundry.alignment.gym.making.word_lists import draw_word_list
from llm_foundry.alignment.gym.parsing.replies import GymReply
from llm_foundry.alignment.gym.verifiers.choice import Choice


class FrequencyChoice(Choice):
    """Verifier of the more frequent word. In "A appears more often than B", B is no second guess."""

    def get_chance(self) -> float:
        return 0.5  # the options are all of the list's words, and the question names two

    def check(self, reply: GymReply) -> dict[str, bool]:
        loser = reply.language["tasks.more_frequent_word.loser"]
        return super().check(replace(reply, text=regex.sub(loser, "", reply.text, flags=regex.IGNORECASE)))


VERIFIER = FrequencyChoice


def generate(draw: Draw) -> Problem:
    words = draw_word_list(draw)
    a, b = draw.rng.sample(sorted(set(words)), 2)
    require(words.count(a) != words.count(b))
    return ask(FrequencyChoice.among(max(a, b, key=words.count), words), words=words, a=a, b=b)
