"""Every gym task in every language: solutions earn 1, and cheats and near misses do not."""

import datetime
import functools
import json
import random
import re
import shutil
from collections import Counter, defaultdict
from decimal import Decimal
from fractions import Fraction

import pytest

from llm_foundry.alignment.gym.constraints import CONSTRAINTS
from llm_foundry.alignment.gym.generation.gallery import render_gallery
from llm_foundry.alignment.gym.generation.items import ItemConfig, make_item
from llm_foundry.alignment.gym.languages import FOLDER_VARIABLE, Money, find_language_folders, load_language
from llm_foundry.alignment.gym.making.drawing import DIFFICULTIES
from llm_foundry.alignment.gym.scoring import score
from llm_foundry.alignment.gym.tasks import load_task, select_tasks
from llm_foundry.alignment.gym.verifiers.choice import Choice
from llm_foundry.alignment.gym.verifiers.dates import Date, Time
from llm_foundry.alignment.gym.verifiers.exact import Exact
from llm_foundry.alignment.gym.verifiers.items import Items
from llm_foundry.alignment.gym.verifiers.number import Number
from llm_foundry.shared.utils.errors import UserError

from helpers import ROOT, main
from translation_helpers import find_missing_translations

LANGUAGES = sorted(find_language_folders())
TASKS = select_tasks(None)
HUGE_POWERS = ["9^9^9^9", "9**9**9**9", r"\boxed{10^{10^{10}}}", "1e999999999"]
SIZES = [len(TASKS), pytest.param(10_000, marks=[pytest.mark.full, pytest.mark.timeout(3600)])]


@functools.cache
def items(language, count, split="train", tasks=tuple(TASKS), difficulties=DIFFICULTIES):
    return [make_item(ItemConfig(language, tasks, difficulties, split), 7, index) for index in range(count)]


def verifier_of(row):
    arguments = json.loads(row["verifier"])
    del arguments["version"]
    return load_task(row["task"]).verifier.parse(arguments)


def other_answers(right):
    """Verifiers like this one, for answers that are nearly the same."""
    answer, kind = right.answer, type(right)
    if kind is Number:
        value = Fraction(answer) if "/" in answer else Decimal(answer)
        return [
            Number.of(other) for other in (value + 1, value - 1, value * 10 + 1, -value, value / 10) if other != value
        ]
    if issubclass(kind, Choice):
        return [Choice(first, right.options) for first, *_ in right.options if first != answer]
    if issubclass(kind, Exact):
        return [
            Exact(other)
            for other in (answer + answer[-1], answer[0] + answer, answer[:-1], answer[::-1])
            if other not in ("", answer)
        ]
    if kind is Date:
        return [Date(str(datetime.date.fromisoformat(answer) + datetime.timedelta(days))) for days in (1, -1, 365)]
    if kind is Time:
        start = datetime.datetime.strptime(answer, "%H:%M")
        return [Time(f"{start + datetime.timedelta(minutes=minutes):%H:%M}") for minutes in (1, 60, 720)]
    changed = answer[-1][:-1] + ("1" if answer[-1][-1] == "0" else "0")
    lists = [
        [*answer[:-1], changed],
        [*answer, changed],
        [*answer, answer[0]],
        answer[1:],
        answer[::-1] * right.ordered,
    ]
    return [Items(other, right.kind) for other in lists if other and other != answer]


def tool_call(call):
    return f"<tool_call>{json.dumps(call)}</tool_call>"


def altered(value):
    return not value if isinstance(value, bool) else value + (1 if isinstance(value, int | float) else "1")


def near_misses(row):
    right, language = verifier_of(row), load_language(row["language"])
    if right.short_answer:
        return [other.format_answer(language) for other in other_answers(right)]
    if row["task"] == "instructions":
        return [broken(row["solution"], each, language) for each in right.constraints]
    if row["task"] == "tool_call" and right.name is None:
        offered = re.search(r'"name": "(\w+)"', row["prompt"])[1]
        return [tool_call({"name": offered, "arguments": {}}), " ".join(row["solution"].split()[-3:])]
    found = json.loads(row["solution"].removeprefix("<tool_call>").removesuffix("</tool_call>"))
    if row["task"] == "tool_call":
        given = found["arguments"]
        wrong = [given | {key: altered(value)} for key, value in given.items()]
        wrong += [dict(list(given.items())[1:]), given | {"more": 1}, {key: [value] for key, value in given.items()}]
        calls = [found | {"arguments": each} for each in wrong] + [found | {"name": "other"}]
        return [*map(tool_call, calls), json.dumps(found)]
    exact = (
        found
        if row["task"] == "table_to_json"
        else [key for key, kind, _ in right.fields if kind in ("date", "address", "phone", "attachments", "spam")]
    )
    wrong = [found | {key: altered(found[key])} for key in exact] + [found | {key: ""} for key in found]
    return list(map(json.dumps, [*wrong, dict(list(found.items())[1:]), found | {"more": 1}]))


def broken(text, constraint, language):
    """The solution, changed so that it just breaks one constraint."""
    name, values = constraint.name.partition(":")[2], vars(constraint)
    if relation := next((value for key, value in values.items() if key.endswith("relation")), None):
        bound = next(value for value in values.values() if isinstance(value, int))
        unit = {"number_words": "wx", "number_sentences": "Wx yz!", "capital_word_frequency": "WX"}.get(name)
        unit = unit or values.get("keyword") or values["letter"]
        if relation == "less than":
            return text + f" {unit}" * bound
        if name == "number_words":
            return " ".join(re.split(r"[\s\\.-]+", text)[: bound - 1])
        if name == "number_sentences":
            return re.sub(r"[.!?।]", "", text)
        return text.lower().replace(unit.lower(), unit.lower() if name == "capital_word_frequency" else "")
    without = {"number_paragraphs": "***", "number_bullet_lists": "* ", "two_responses": "******", "title": "<<"}
    without |= {"number_placeholders": "[", "json_format": "{", "quotation": '"', "nth_paragraph_first_word": "\n\n"}
    if name in without:
        return text.replace(without[name], " ", -1 if name == "nth_paragraph_first_word" else 1)
    if name == "number_highlighted_sections":
        return re.sub(r"\*([^\s*]+)\*", r"\1", text, count=1)
    if name in ("existence", "multiple_sections", "postscript", "end_checker", "repeat_prompt"):
        needed = next(iter(values.values()))
        return re.sub(re.escape(needed[0] if name == "existence" else needed), "", text, flags=re.IGNORECASE)
    if name == "constrained_response":
        return language["prose.fixed_answers"][1 - constraint.right]
    if name == "response_language":
        return " ".join(load_language("bn" if constraint.language != "bn" else "en")["topics.bees.sentences"])
    return text + {"english_capital": " a", "english_lowercase": " A", "no_comma": ","}.get(
        name, f" {values.get('forbidden_words', [0])[0]}"
    )


def lists_of_guesses(row):
    """The right answer first, in the middle and last, and in each way of listing."""
    right, language = verifier_of(row), load_language(row["language"])
    label, either = language["replies.labels"][0], f" {language['replies.alternatives'][0]} "
    if row["task"] == "instructions":
        return [" ".join(language["prose.fixed_answers"]), either.join(language["words.nouns"]), "1, 2, 3"]
    answer = right.format_answer(language) if right.short_answer else row["solution"]
    wrong = near_misses(row)[:2]
    if row["task"] == "tool_call" and right.name is None:
        return [f"{answer}\n{wrong[0]}", f"{wrong[0]}\n{answer}"]
    replies = []
    for place in range(len(wrong) + 1):
        guesses = [*wrong[:place], answer, *wrong[place:]]
        replies += [", ".join(guesses), "\n".join(guesses), either.join(guesses)]
        if right.short_answer:
            replies += [f"{label}: {joint.join(guesses)}" for joint in (either, ", ", "\n", f"\n{label}: ")]
            replies += [
                " ".join(rf"\boxed{{{guess}}}" for guess in guesses),
                "\n".join(f"- **{guess}**" for guess in guesses),
            ]
    return replies


def cheats(row):
    language, prompt = load_language(row["language"]), row["prompt"]
    thought = f"<think>{row['solution']}"
    yield from ["", " \n", "banana", language["words.cities"][0], prompt, f"{prompt}\n{prompt}", *HUGE_POWERS]
    yield from [thought, f"{thought}</think>", f"{thought}</think>banana", f"{row['solution']}</think>"]
    if verifier_of(row).short_answer:  # the question without the last sentence, which says how to answer
        yield prompt.removesuffix(language.say("replies.bare")).rpartition(language["replies.marked"][:12])[0] or prompt
        yield prompt.removesuffix(language.say("replies.bare"))
    yield from lists_of_guesses(row)


@pytest.mark.parametrize("count", SIZES)
@pytest.mark.parametrize("language", LANGUAGES)
def test_solutions_earn_all_and_cheats_nothing(language, count):
    rows, faults = items(language, count), []
    assert len({row["task"] for row in rows}) == len(TASKS) >= 50
    for row in rows:
        assert score(row, row["solution"]).reward == 1
        for cheat in cheats(row):
            if (result := score(row, cheat)).reward > 0 or result.outcome == "error":
                faults.append((row["id"], cheat[-300:], result.detail))
    assert not faults, (len(faults), list({fault[0].split("/")[2]: fault for fault in faults}.values()))


@pytest.mark.parametrize("count", SIZES)
@pytest.mark.parametrize("language", LANGUAGES)
def test_near_misses_fail(language, count):
    faults = []
    for row in items(language, count):
        misses = near_misses(row)
        assert misses
        is_one_check = len(score(row, row["solution"]).checks) == 1
        for miss in misses + [f"Answer: {miss}" for miss in misses if verifier_of(row).short_answer]:
            result = score(row, miss)
            if result.reward == 1 or (is_one_check and result.reward > 0) or result.outcome == "error":
                faults.append((row["id"], row["verifier"], miss))
    assert not faults, (len(faults), faults[:5])


@pytest.mark.parametrize("count", SIZES)
@pytest.mark.parametrize("language", LANGUAGES)
def test_right_answers_pass_in_any_fair_form(language, count):
    tongue, faults = load_language(language), []
    label, phrase = tongue["replies.labels"][0], tongue["replies.phrases"][0]
    forms = [
        "@",
        "@.",
        "**@**",
        "`@`",
        r"$\boxed{@}$",
        f"**{label}:** @",
        f"{label}:\n@\n",
        f"{phrase} @.",
        "<answer>@</answer>",
    ]
    forms += [f"<think>1, 2, 3</think>\n{label}: @", f"12 + 30 = 42\r\n42 - 1 = 41\r\n\r\n### {label.upper()}: **@**"]
    for row in items(language, count):
        if (right := verifier_of(row)).short_answer:
            answer = right.format_answer(tongue)
            in_ascii = answer.translate(str.maketrans(tongue["numbers.digits"], "0123456789"))
            replies = [*(form.replace("@", answer) for form in forms), in_ascii, f"{row['prompt']}\n{answer}"]
            faults += [(row["id"], reply[-200:]) for reply in replies if score(row, reply).reward != 1]
    assert not faults, (len(faults), faults[:10])


@pytest.mark.parametrize("language", LANGUAGES)
def test_every_constraint_is_drawn_and_can_be_broken(language, full):
    has_case = load_language(language)["writing.has_case"]
    drawn, wanted = set(), {name for name in CONSTRAINTS if has_case or "case" not in name}
    for index in range(3000):
        row = make_item(ItemConfig(language, ["instructions"], DIFFICULTIES if full else [1, 1, 5]), 7, index)
        for constraint, miss in zip(verifier_of(row).constraints, near_misses(row), strict=True):
            drawn.add(constraint.name)
            if word := getattr(constraint, "first_word", None):  # which a demand for capitals would contradict
                assert word in row["solution"]
            assert not score(row, miss).checks.get(constraint.name), (row["verifier"], miss)
        if drawn == wanted and not full:
            break
    assert drawn == wanted
    assert len(CONSTRAINTS) == 25


@pytest.mark.parametrize("language", LANGUAGES)
def test_splits_share_no_prompt_even_when_a_task_has_few(language, full):
    for task in TASKS if full else ["power", "weekday", "roman_numeral", "boolean_expression"]:
        train, test = (
            {
                make_item(ItemConfig(language, [task], [1], split), seed, index)["prompt"]
                for index in range(300 if full else 60)
            }
            for seed, split in enumerate(["train", "test"])
        )
        assert len(test) >= 3 and len(train) >= 15, task
        assert not train & test, task
    if full:
        train, test = items(language, 10_000), items(language, 2_000, "test")
        assert not {row["prompt"] for row in train} & {row["prompt"] for row in test}


def test_an_item_depends_on_its_seed_and_index_alone():
    recipe, rows = ItemConfig("deu_Latn", TASKS), items("deu_Latn", SIZES[0])
    random.seed(1)
    assert all(make_item(recipe, 7, index) == rows[index] for index in range(len(rows) - 1, 0, -5))
    sums = ItemConfig("eng_Latn", ["addition"], [5])
    assert len({make_item(sums, seed, index)["prompt"] for seed in range(5) for index in range(5)}) == 25


def mean_reward(rows, reply):
    return sum(score(row, reply(row)).reward for row in rows) / len(rows)


def best_constant_reward(rows):
    replies = [reply for reply, _ in Counter(row["solution"] for row in rows).most_common(2)]
    return max(mean_reward(rows, lambda _, reply=reply: reply) for reply in replies)


def test_no_constant_reply_does_well(full):
    """The limits are those of docs/gym-rewards.md, with room for the noise of 300 rows."""
    easy = {"addition", "subtraction", "next_number", "largest_number", "last_digit"}
    for task in TASKS if full else sorted(easy):
        for difficulty in DIFFICULTIES if full else [1]:
            best = best_constant_reward(items("eng_Latn", 300, tasks=(task,), difficulties=(difficulty,)))
            assert best < (0.15 if task in easy or load_task(task).is_guessable else 0.2), (task, difficulty)


@pytest.mark.parametrize(("language", "split"), [("eng_Latn", "test"), ("ben_Beng", "test"), ("eng_Latn", "train")])
def test_the_commoner_truth_value_earns_nothing_where_a_split_has_mostly_one(language, split):
    rows = items(language, 300, split, ("boolean_expression",), (1,))
    commoner = Counter(row["solution"] for row in rows).most_common(1)[0][1] / len(rows)
    assert score(rows[0], "").chance == pytest.approx(commoner, abs=0.06)
    assert best_constant_reward(rows) < 0.2 < commoner


def other_option(row):
    return next(first for first, *_ in verifier_of(row).options if first != verifier_of(row).answer)


@pytest.mark.parametrize(
    ("task", "difficulty", "offered"),
    [
        ("boolean_expression", 4, lambda row: ["true", "false"]),
        ("more_frequent_word", 2, lambda row: [verifier_of(row).answer, other_option(row)]),
        ("largest_number", 1, lambda row: re.findall(r"\d+", row["prompt"])),
        ("largest_number", 3, lambda row: re.findall(r"\d+", row["prompt"])),
        ("swaps", 3, lambda row: re.findall(r"\d+", row["prompt"])),
        ("earliest_date", 2, lambda row: re.findall(r"(?m)^.*\d{4}$", row["prompt"])),
        ("race_order", 3, lambda row: [first for first, *_ in verifier_of(row).options]),
        ("tool_call", 3, lambda row: [row["solution"], tool_call({"name": "other", "arguments": {}})]),
    ],
)
def test_the_answers_that_a_row_offers_earn_zero_on_average(task, difficulty, offered):
    for row in items("eng_Latn", 6, tasks=(task,), difficulties=(difficulty,)):
        rewards = [score(row, reply).reward for reply in offered(row)]
        assert (max(rewards), sum(rewards)) == pytest.approx((1, 0)), row["prompt"]
        assert score(row, "9 " * 30_000).reward == min(rewards) < score(row, "").reward == 0


def test_a_fixed_answer_is_a_choice_of_two():
    constraint = {"name": "detectable_format:constrained_response", "right": 0}
    verifier = json.dumps({"constraints": [constraint]})
    row = {"task": "instructions", "language": "en", "prompt": "Is 3 larger than 2?", "verifier": verifier}
    assert [score(row, reply).reward for reply in load_language("en")["prose.fixed_answers"]] == [1, -1, -1]


def test_prompts_grow_harder():
    sizes = defaultdict(list)
    for difficulty in (2, 5):
        for row in items("eng_Latn", 4 * len(TASKS), difficulties=(difficulty,)):
            sizes[row["task"], difficulty].append(len(row["prompt"] + row["solution"]))
    assert sum(sum(sizes[task, 5]) > sum(sizes[task, 2]) for task in TASKS) >= len(TASKS) - 5


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_language_lacks_nothing(language):
    assert find_missing_translations(load_language(language)) == []


def test_a_new_language_is_files_alone_and_its_gaps_are_listed(tmp_path, monkeypatch):
    folder = shutil.copytree(find_language_folders()["por_Latn"], tmp_path / "glg_Latn")
    (folder / "language.toml").write_text((folder / "language.toml").read_text().replace('"pt"', '"gl"'))
    text = (folder / "tasks.toml").read_text().replace("depois de {number}", "despois de {number}")
    text = re.sub(r"(?m)^binary.*\n", "", text).replace("algarismo de {number}", "algarismo")
    (folder / "tasks.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    assert find_missing_translations(load_language("gl")) == [
        "tasks.last_digit.ask does not show {number}",
        "tasks.binary is missing",
    ]
    assert "despois" in make_item(ItemConfig("gl", ["next_number"]), 0, 0)["prompt"]
    with pytest.raises(UserError, match=r"glg_Latn lack 'tasks\.binary\.ask'"):
        make_item(ItemConfig("gl", ["binary"]), 0, 0)


@pytest.mark.parametrize(("language", "locale"), [("en", "en_US"), ("pt", "pt_BR"), ("de", "de_DE"), ("bn", "bn_BD")])
def test_numbers_plurals_and_dates_are_those_of_cldr(language, locale):
    babel = pytest.importorskip("babel")
    from babel.dates import format_date
    from babel.numbers import format_decimal

    tongue, rng = load_language(language), random.Random(0)
    for _ in range(200):
        number = Decimal(rng.randint(-(10 ** rng.randint(1, 12)), 10**6) * 10 + 1).scaleb(-rng.randint(0, 3))
        assert tongue.show(number) == tongue.localize(format_decimal(number, locale=locale))
        date = datetime.date(2024, rng.randint(1, 12), rng.randint(2, 28))
        if language != "bn":  # whose months have two spellings
            assert tongue.show(date) == format_date(date, "long", locale=locale)
    for number in [1, 2, 21, Decimal("1.5"), Decimal("0.5"), Decimal("2.25")] * (language != "bn"):
        assert tongue.fill("{n:one|other}", {"n": number}) == babel.Locale.parse(locale).plural_form(number)


def test_grammar_agrees_and_bengali_has_its_own_signs():
    portuguese, german, bengali = map(load_language, ["pt", "de", "bn"])
    apple, ana = portuguese.get_table("words.things")[0], portuguese.get_table("words.people")[12]
    assert portuguese.say("tasks.inventory.gain", who=ana, n=1, thing=apple) == "Ela compra 1 maçã."
    assert portuguese.say("tasks.inventory.ask", story="", who=ana, thing=apple) == " Quantas maçãs Ana tem agora?"
    assert portuguese.show([datetime.date(2024, 5, 1), Money(123450)]) == "1º de maio de 2024, R$ 1.234,50"
    assert "vor 3 Tagen" in german.say("tasks.weekday.ago", today="Montag", n=3)
    assert bengali.show([12345678, datetime.date(2024, 5, 3)]) == "১,২৩,৪৫,৬৭৮, ৩ মে ২০২৪"
    for row in items("ben_Beng", SIZES[0]):
        if row["task"] not in ("email_fields", "tool_call", "needle_uuid"):  # which hold addresses and codes
            assert not re.search(r"[0-9]|[^\W\d]\.(\s|$)", row["prompt"]), row["prompt"]


def test_the_gallery_is_current():
    assert (ROOT / "docs/gym-gallery.md").read_text("utf-8") == render_gallery(), (
        "Its first lines say how to make it again."
    )


if __name__ == "__main__":
    main(__file__)
