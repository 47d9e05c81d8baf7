"""Find one key's UUID among those of other keys."""

import uuid

from llm_foundry.alignment.gym.making.drawing import Draw, Problem
from llm_foundry.alignment.gym.making.haystacks import make_haystack
from llm_foundry.alignment.gym.verifiers.items import Items

VERIFIER = Items


def generate(draw: Draw) -> Problem:
    keys = draw.words(1 + draw.difficulty)
    codes = [str(uuid.UUID(int=draw.rng.getrandbits(128), version=4)) for _ in keys]
    return make_haystack(draw, Items(codes[:1], "uuids"), list(zip(keys, codes, strict=True)), key=keys[0])
