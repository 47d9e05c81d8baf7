"""The gym's answers are right: a second solver, which sees only the English prompt, gets full reward."""

import calendar
import datetime
import itertools
import json
import math
import re
import statistics
from collections import Counter
from fractions import Fraction

import pytest
import sympy
from sympy.parsing.sympy_parser import parse_expr

from llm_foundry.alignment.gym.generation.items import ItemConfig, make_item
from llm_foundry.alignment.gym.scoring import score
from llm_foundry.alignment.gym.tasks import select_tasks

from helpers import main

X, Y = sympy.symbols("x y")
SECONDS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}
PLACES = ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth"]


def one(pattern, text):
    return re.search(pattern, text)[1]


def numbers(text):
    return [Fraction(found.replace(",", "")) for found in re.findall(r"-?\d+(?:,\d{3})*(?:[./]\d+)?", text)]


def dates(text):
    return [datetime.datetime.strptime(found, "%B %d, %Y") for found in re.findall(r"\w+ \d+, \d{4}", text)]


def quoted(text):
    return re.findall(r'"(.+?)"', text)


def listed(text):
    return (text.split("\n")[0] if "\n" in text else one(r": (.*)\.", text)).split(", ")


def table(text):
    rows = re.findall(r"\| (\w+) \| (\w+) \| (\d+) \| (\d+) \|", text)
    city = re.search(r"people in (\w+)", text)
    return {name: (int(age), int(points)) for name, place, age, points in rows if not city or place == city[1]}


def equations(text):
    found = re.findall(r"[-\dxy(][-+\dxy²() ]* = [-+\dxy ]+", text)
    sides = [re.sub(r"(\d)([xy(])", r"\1*\2", each).replace("²", "**2").split("=") for each in found]
    return [parse_expr(left) - parse_expr(right) for left, right in sides]


def codes(text):
    keys = quoted(text.rpartition("\n")[2])
    return [code for key in keys for code in re.findall(rf'code for "{key}" is ([\w-]+)', text)]


def roman(text, n):
    values = [1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1]
    signs = zip(values, ["M", "CM", "D", "CD", "C", "XC", "L", "XL", "X", "IX", "V", "IV", "I"], strict=True)
    rest, numeral = n[0], ""
    for value, sign in signs:
        times, rest = divmod(rest, value)
        numeral += sign * times
    return numeral


def sequence(text, n):
    steps = [b - a for a, b in itertools.pairwise(n)]
    if len({b - a for a, b in itertools.pairwise(steps)}) == 1:
        return n[-1] + 2 * steps[-1] - steps[-2]
    if all(a + b == c for a, b, c in zip(n, n[1:], n[2:], strict=False)):
        return n[-1] + n[-2]
    return n[-1] + steps[-1] ** 2 / steps[-2]


def inventory(text, n):
    stem = one(r"How many (\w+)", text)[:3]
    return sum(
        int(count) * (-1 if verb == "gives" else 1)
        for verb, count in re.findall(rf"(has|buys|gives) (\d+) {stem}", text)
    )


def ages(text, n):
    known = {who: int(age) for who, age in re.findall(r"(\w+) is (\d+) years old\.", text)}
    for who, gap, way, other in re.findall(r"(\w+) is (\d+) years? (older|younger) than (\w+)", text) * 9:
        if other in known:
            known[who] = known[other] + int(gap) * (1 if way == "older" else -1)
    return known[one(r"How old is (\w+)", text)]


def sharing(text, n):
    people = re.split(", | and ", text.split(" share")[0])
    return n[0] * n[1 + people.index(one(r"does (\w+)", text))] / sum(n[1:])


def rectangle(text, n):
    if "field" in text:
        return (n[0] / 4 - n[1] / 2) * (n[0] / 4 + n[1] / 2)
    return n[0] * n[1] if "area" in text else 2 * sum(n)


def metric_units(text, n):
    sizes = {"m": Fraction(1, 1000), "c": Fraction(1, 100), "k": 1000}
    symbol, prefix = one(r"\d ([a-z]+)", text), one(r"(milli|centi|kilo|)(?:metre|gram|litre)", text)
    return n[0] * sizes.get(symbol[:-1], 1) / sizes.get(prefix[:1], 1)


def race_order(text, n):
    before = dict(re.findall(r"(\w+) finished ahead of (\w+)", text))
    before |= {a: b for b, a in re.findall(r"(\w+) finished behind (\w+)", text)}
    (who,) = before.keys() - before.values()
    for _ in range(PLACES.index(one(r"Who finished (\w+)", text))):
        who = before[who]
    return who


def one_truth_teller(text, n):
    claims = re.findall(r'(\w+): "(\w+) (ate|did not)', text)
    (culprit,) = [
        suspect
        for suspect, _, _ in claims
        if n[0] == sum(((who if about == "I" else about) == suspect) == (verb == "ate") for who, about, verb in claims)
    ]
    return culprit


def liars(text, n):
    honest = {one(r"\. (\w+) tells the truth", text): True}
    for who, other, verb in re.findall(r"(\w+) says that (\w+) (\w+)", text) * 20:
        if other in honest:
            honest[who] = honest[other] == (verb == "tells")
    return list(honest.values()).count(False)


def swaps(text, n):
    cards = dict(re.findall(r"(\w+) holds card (\d+)", text))
    for a, b in re.findall(r"Then (\w+) and (\w+)", text):
        cards |= {a: cards[b], b: cards[a]}
    return cards[one(r"that (\w+) holds", text)]


def grid_walk(text, n):
    end = sum(int(steps) * 1j ** "enws".index(way) for steps, way in re.findall(r"(\d+) steps? (\w)", text))
    return round(abs(end.real) + abs(end.imag))


def email_fields(text, n):
    found = {"date": str(dates(text)[0].date()), "sender_email": one("<(.*)>", text), "phone": one("Phone: (.*)", text)}
    found |= {"attachments": one("Attachments: (.*)", text).count("."), "spam": "Flag: YES" in text}
    return json.dumps({key: found.get(key, "something") for key in re.findall(r'- "(\w+)"', text)})


def tool_call(text, n):
    request = one(r"Request: (?:.* hurry\. )?(.*)", text)
    n, names = (
        [float(each) if each % 1 else int(each) for each in numbers(request)],
        re.findall(r"(?<= )[A-Z]\w+", request),
    )
    name, arguments = next(
        (name, arguments())
        for word, name, arguments in [
            ("weather", "get_weather", lambda: {"city": names[0], "days": n[0]}),
            ("Book", "book_table", lambda: {"name": names[0], "people": n[0], "outdoors": "outdoors" in request}),
            ("timer", "set_timer", lambda: {"minutes": n[0]}),
            (
                "trains",
                "find_trains",
                lambda: {"origin": names[0], "destination": names[1], "date": str(dates(request)[0].date())},
            ),
            ("Transfer", "transfer_money", lambda: {"recipient": names[0], "amount": n[0]}),
            ("dictionary", "define_word", lambda: {"word": quoted(request)[0]}),
            ("heating", "set_thermostat", lambda: {"degrees": n[0]}),
            ("parcel", "track_parcel", lambda: {"code": names[0]}),
        ]
        if word in request
    )
    if name not in text:
        return f"Sorry, but I have no way to {name.replace('_', ' ')} for you ({request.split()[-2]})."
    return f"I will do that.\n<tool_call>{json.dumps({'arguments': arguments, 'name': name})}</tool_call>"


SOLVERS = {
    **{
        each.__name__: each for each in (sequence, inventory, ages, sharing, rectangle, metric_units, race_order, liars)
    },
    **{each.__name__: each for each in (one_truth_teller, swaps, grid_walk, email_fields, tool_call)},
    **dict.fromkeys(["addition", "decimal_sum", "fraction_sum", "lowest_terms"], lambda t, n: sum(n)),
    **dict.fromkeys(["needle", "needle_values", "needle_keys", "needle_uuid"], lambda t, n: codes(t)),
    "subtraction": lambda t, n: n[1] - n[0] if "from" in t else n[0] - n[1],
    "multiplication": lambda t, n: n[0] * n[1],
    "division": lambda t, n: n[0] / n[1],
    "remainder": lambda t, n: n[0] % n[1],
    "next_number": lambda t, n: n[0] + 1,
    "largest_number": lambda t, n: max(n),
    "last_digit": lambda t, n: t[-2],
    "expression": lambda t, n: parse_expr(one(r"([\d(].*)[.?]", t).replace("×", "*")),
    "percentage": lambda t, n: n[0] * n[1] / 100 if "%" in t else f"{100 * n[0] / n[1]}%",
    "power": lambda t, n: n[0] ** n[1],
    "greatest_divisor": lambda t, n: sympy.gcd(*map(int, n)),
    "least_multiple": lambda t, n: sympy.ilcm(*map(int, n)),
    "prime_factors": lambda t, n: f"{n[0]} = " + " × ".join(f"{p}^{k}" for p, k in sympy.factorint(int(n[0])).items()),
    "rounding": lambda t, n: round(n[0], int(sum(n[1:]))),
    "digit_sum": lambda t, n: sum(map(int, re.findall(r"\d", t))),
    "average": lambda t, n: statistics.mean(n),
    "binary": lambda t, n: bin(int(n[0]))[2:],
    "roman_numeral": roman,
    "linear_equation": lambda t, n: f"x = {sympy.solve(equations(t)[0])[0]}",
    "equation_system": lambda t, n: "y = {1}, x = {0}".format(*next(iter(sympy.linsolve(equations(t), X, Y)))),
    "quadratic_roots": lambda t, n: "x_1 = {1} or x_2 = {0}".format(*sympy.roots(equations(t)[0])),
    "change": lambda t, n: n[-1] - sum(count * price for count, price in zip(n[::2], n[1::2], strict=False)),
    "discount": lambda t, n: n[1] / (1 - n[0] / 100) if "before" in t else n[0] * (1 - n[1] / 100),
    "journey": lambda t, n: sum(hours * speed for hours, speed in zip(n[::2], n[1::2], strict=True)),
    "weekday": lambda t, n: calendar.day_name[
        (list(calendar.day_name).index(one(r"is (\w+)", t)) + int(-n[0] if "ago" in t else n[0])) % 7
    ],
    "date_shift": lambda t, n: f"{dates(t)[0] + datetime.timedelta(int(-n[0] if 'before' in t else n[0])):%d %b %Y}",
    "days_between": lambda t, n: (dates(t)[1] - dates(t)[0]).days,
    "earliest_date": lambda t, n: f"{min(dates(t)):%m/%d/%Y}",
    "arrival_time": lambda t, n: (
        f"{datetime.datetime(2000, 1, 1) + datetime.timedelta(minutes=int(60 * n[0] + n[1] + n[3])):%I:%M %p}"
    ),
    "duration": lambda t, n: (
        sum(int(k) * SECONDS[unit] for k, unit in re.findall(r"(\d+) (\w+?)s?\b", t)) // SECONDS[one(r"many (\w+)s", t)]
    ),
    "temperature": lambda t, n: (n[-1] - 32) * 5 / 9 if "°F" in t else n[-1] * 9 / 5 + 32,
    "sort_numbers": lambda t, n: sorted(map(int, listed(t)), reverse="from largest" in t),
    "sort_words": lambda t, n: sorted(listed(t)),
    "boolean_expression": lambda t, n: (
        eval(one(r"\? (.*)\.", t).lower().replace("true", "1").replace("false", "0")) == 1
    ),
    "reverse_letters": lambda t, n: "".join(reversed(quoted(t)[0])),
    "count_letter": lambda t, n: Counter(quoted(t)[1])[quoted(t)[0]],
    "remove_letter": lambda t, n: re.sub(quoted(t)[0], "", quoted(t)[1]),
    "shift_cipher": lambda t, n: "".join(chr((ord(letter) - 97 + int(n[0])) % 26 + 97) for letter in quoted(t)[0]),
    "reverse_words": lambda t, n: list(reversed(listed(t))),
    "unique_words": lambda t, n: sorted(set(listed(t)), key=listed(t).index),
    "table_lookup": lambda t, n: table(t)[one(r"(\w+)(?: have)?\?", t)]["points does" in t],
    "table_sum": lambda t, n: sum(points for _, points in table(t).values()),
    "table_count": lambda t, n: sum(points > n[-1] for _, points in table(t).values()),
    "table_best": lambda t, n: max(table(t), key=lambda name: table(t)[name][1]),
    "table_to_json": lambda t, n: json.dumps({name: points for name, (_, points) in table(t).items()}),
    "most_common_word": lambda t, n: statistics.mode(listed(t)),
    "rarest_word": lambda t, n: min(listed(t), key=listed(t).count),
    "word_count": lambda t, n: len(re.findall(rf"\b{quoted(t)[0]}\b", t)) - 1,
    "word_at_position": lambda t, n: listed(t)[int(n[0]) - 1],
    "more_frequent_word": lambda t, n: max(quoted(t), key=listed(t).count),
}


def written(answer, task):
    if isinstance(answer, list):
        return ", ".join(map(str, answer))
    if isinstance(answer, Fraction) and task not in ("fraction_sum", "lowest_terms"):
        whole, rest = divmod(abs(answer), 1)
        return f"{'-' * (answer < 0)}{whole}.{math.floor(rest * 10**12):012}"
    return str(answer)


@pytest.mark.parametrize("task", sorted(set(select_tasks(None)) - {"instructions"}))
def test_another_solver_gets_full_reward(task, full):
    for index in range(150 if full else 5):
        row = make_item(ItemConfig("eng_Latn", [task], split="train"), 3, index)
        question = re.sub(r"\s+(Give only the answer\.|End your reply with .*)$", "", row["prompt"])
        reply = written(SOLVERS[task](question, numbers(question)), task)
        assert score(row, reply).reward == 1, (question, reply, row["solution"])


if __name__ == "__main__":
    main(__file__)
