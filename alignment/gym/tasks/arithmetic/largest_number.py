"""Pick the largest of some numbers. From difficulty 4, they have different numbers of decimals."""

from decimal import Decimal

from llm_foundry.alignment.gym.making.drawing import Draw, Problem, require
from llm_foundry.alignment.gym.verifiers.number import Number

VERIFIER = Number
CHANCE = (1 / 2, 1 / 3, 1 / 5, 1 / 5, 1 / 9)


def generate(draw: Draw) -> Problem:
    count, highest = draw.level((2, 30), (3, 100), (5, 999), (5, 999), (9, 999))
    largest = draw.rng.randint(count + 3, highest)
    numbers = [Decimal(number) for number in (largest, *draw.rng.sample(range(1, largest), count - 1))]
    if draw.difficulty >= 4:
        whole = draw.rng.randint(1, 20)
        numbers = [whole + number.scaleb(-draw.rng.choice([3, len(str(number))])).normalize() for number in numbers]
    require(len(set(numbers)) == count)
    draw.rng.shuffle(numbers)
    shown = "; ".join(map(draw.language.show, numbers))  # a comma may be the decimal mark
    return Problem(Number.of(max(numbers)), {"numbers": shown}, subject=str(sorted(numbers)))
