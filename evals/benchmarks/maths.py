"""A user's maths questions as a task, which is scored on the final answer as the gym scores a question bank.

There are three differences. A reply need not mark its answer, since the prompt asks for no mark: its last sentence then
counts, or the result of that sentence's one calculation. A solution with different boxes in different places stands for
its last one. And the file has no language, so its notation is taken from its own text.

If most rows have working, the prompt is that of the harness's gsm8k, and a reply ends at "Question:". Otherwise the
prompt is the bare question, and a reply ends with its line. `no_answer` counts replies that give none or several, and
`timeouts` those past the gym's limits on work. Both are wrong, as is a truncated reply that has not yet answered.
"""

import re
from collections import Counter
from dataclasses import asdict
from typing import Any

from llm_foundry.shared.answers.language import DefaultLanguage
from llm_foundry.shared.answers.maths import MathAnswer
from llm_foundry.shared.answers.numbers import WorkLimitExceeded
from llm_foundry.shared.answers.replies import MAX_STATEMENT_CHARS, ModelReply, NoAttempt, find_boxes
from llm_foundry.shared.answers.solutions import SeveralAnswers, is_ambiguous, read_solution
from llm_foundry.shared.answers.text import clean
from llm_foundry.shared.utils.errors import UserError

VERSION = 2  # of the task. In 1, a reply's first line had to equal the whole answer column.
_SHOTS = 5  # as in the harness's gsm8k, whose prompt this is too
_WORKING_TOKENS, _ANSWER_TOKENS = 512, 128
_SAMPLE = 200  # rows that decide whether a file is maths
_DECIMALS = re.compile(r"(?<![\d.,(\[{])\d+([.,])\d\d?(?![\d)\]]|[.,]\d)")
_LABEL = re.compile(r"\n\W{0,4}([^\W\d][^\d\n:]{1,20}): [^\n]*\Z")

Item = dict[str, Any]


def read_maths_items(items: list[Item], solutions: list[str], places: list[str]) -> list[Item] | None:
    """Return the items with their final answers, or None if most answers are no maths.

    `solutions` are those of a column of their own, or empty.
    """
    texts = [solution or item["answer"] for item, solution in zip(items, solutions, strict=True)]
    notation = _detect_notation([item["question"] for item in items], texts)
    language = DefaultLanguage(**notation)
    sample = items[:: len(items) // _SAMPLE + 1]
    if 2 * sum(_is_maths(item, language) for item in sample) <= len(sample):
        return None
    found = []
    for item, solution, place in zip(items, solutions, places, strict=True):
        question, answer = item["question"], item["answer"]
        if is_ambiguous(answer, question, language):
            raise UserError(
                f"{place}: the file has decimal commas, and the answer '{answer[-40:]}' could also be in English "
                "notation. Write it without grouping, or with a fourth decimal."
            )
        if (right := _read_answer(answer, question, language)) is None:
            if "\n" in answer or len(answer) > MAX_STATEMENT_CHARS // 2:
                raise UserError(f"{place}: its solution has no final answer. End it with a line such as '#### 12'.")
            right = MathAnswer(rf"\text{{{answer}}}")
        shown = solution or answer
        if solution and _read_answer(solution, question, language) != right:
            shown += f"\n#### {answer}"
        found.append(
            {"question": question, "answer": right.answer, "solution": shown, "right": asdict(right)} | notation
        )
    return found


def build_maths_config(items: list[Item]) -> dict[str, Any]:
    """Return what a maths task has in place of the settings for short answers."""
    config = {
        "process_results": score_reply,
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
        "fewshot_config": {"doc_to_target": "solution"},
        "metadata": {"version": VERSION},
    }
    if 2 * sum(map(_shows_working, items)) <= len(items):
        return config | {"generation_kwargs": {"until": ["\n"], "max_gen_toks": _ANSWER_TOKENS}}
    return config | {
        "doc_to_text": _format_question,
        "generation_kwargs": {"until": ["Question:"], "max_gen_toks": _WORKING_TOKENS},
        "num_fewshot": min(_SHOTS, len(items) - 1),
    }


def score_reply(item: Item, replies: list[str]) -> dict[str, float]:
    return {"exact_match": float(judge_reply(item, replies[0]) == "right")}


def judge_reply(item: Item, text: str) -> str:
    """Return right, wrong, no_answer or timeout."""
    language = DefaultLanguage(item["decimal"], item["labels"])
    reply = ModelReply(clean(text).strip(), item["question"], language, last_line=True)
    try:
        return "right" if MathAnswer(**item["right"]).is_given_by(reply) else "wrong"
    except NoAttempt:
        return "no_answer"
    except (WorkLimitExceeded, RecursionError):
        return "timeout"


def _format_question(item: Item) -> str:
    return f"Question: {item['question']}\nAnswer:"


def _shows_working(item: Item) -> bool:
    solution = item["solution"]
    is_marked = "####" in solution or find_boxes(solution, lines=False)
    return "\n" in solution or len(solution.split()) > (2 if is_marked else 5) + len(item["answer"].split())


def _read_answer(answer: str, question: str, language: DefaultLanguage) -> MathAnswer | None:
    try:
        return read_solution(answer, question, language)
    except SeveralAnswers as several:  # the last box is what published scores use
        return several.last


def _is_maths(item: Item, language: DefaultLanguage) -> bool:
    is_code = re.fullmatch(r"0\d+", item["answer"])  # 007 is not 7
    return not is_code and bool(
        re.search(r"[\d\\\n]|####", item["answer"]) and _read_answer(item["answer"], item["question"], language)
    )


def _detect_notation(questions: list[str], answers: list[str]) -> dict[str, Any]:
    """Return the file's commoner decimal mark, and the label of its last lines, such as "Resposta:"."""
    marks = Counter(mark for text in (*questions, *answers) for mark in _DECIMALS.findall(text))
    labels = Counter(found[1].strip("*_ ") for text in answers if (found := _LABEL.search(text)))
    usual = [label for label, count in labels.items() if 2 * count > len(answers)]
    return {"decimal": "," if marks[","] > marks["."] else ".", "labels": usual}
