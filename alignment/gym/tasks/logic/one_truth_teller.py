"""Find the culprit, knowing how many of the suspects tell the truth."""

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask, require
from llm_foundry.alignment.gym.verifiers.choice import Choice

VERIFIER = Choice


def generate(draw: Draw) -> Problem:
    people = draw.people(draw.level(3, 4, 5, 6, 8))
    claims = [(who, draw.rng.choice(people), draw.rng.random() < 0.5) for who in people]
    truths = [sum((about == culprit) == accuses for _, about, accuses in claims) for culprit in people]
    culprit = draw.rng.randrange(len(people))
    require(truths.count(truths[culprit]) == 1 and 0 < truths[culprit] < len(people))
    said = []
    for who, about, accuses in claims:
        template = ("confess" if accuses else "deny") if who == about else ("accuse" if accuses else "clear")
        said.append(draw.say(template, who=who, other=about))
    return ask(Choice.among(people[culprit], people), people=people, claims="\n".join(said), n=truths[culprit])
