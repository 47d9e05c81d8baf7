"""List a number's prime factors, in any order. Powers such as 2^3 are understood."""

import math

import regex

from llm_foundry.alignment.gym.languages import GymLanguage
from llm_foundry.alignment.gym.making.drawing import Draw, Problem, ask
from llm_foundry.alignment.gym.verifiers.items import Items

_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47)


class PrimeFactors(Items):
    """Verifier of a list of factors, which may be written as a product with powers."""

    def find_items(self, statement: str, language: GymLanguage) -> list[str]:
        factors = []
        product = regex.sub(r"(?<=\d) ?x ?(?=\d)", " × ", statement.replace("{", "").replace("}", ""))
        product = regex.sub(r"(?<=[\d²³⁴-⁹]) ?= ?[\d.,]++\W*+$", "", product)
        for item in super().find_items(regex.sub(r"^[^=\d]*+[\d.,]++ ?=", "", product), language):
            base, _, exponent = item.partition("^")
            factors += [base] * int(exponent) if regex.fullmatch(r"[1-9]", exponent) else [item]
        return factors


VERIFIER = PrimeFactors


def generate(draw: Draw) -> Problem:
    primes = _PRIMES[: draw.level(6, 7, 9, 12, 15)]
    factors = sorted(draw.rng.choices(primes, k=draw.rng.randint(2, draw.level(3, 4, 4, 5, 6))))
    return ask(PrimeFactors.integers(factors, ordered=False), number=math.prod(factors))
