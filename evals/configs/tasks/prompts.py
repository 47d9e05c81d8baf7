"""How the tasks in this folder put their rows to a model. The wording is model-written.

A change to this file scores those tasks again.
"""

from collections.abc import Callable
from typing import Any

Row = dict[str, Any]


def _each_row(convert: Callable[[Row], Row | None]) -> Callable[[Any], Any]:
    """Make a function of one row into a process_docs. It returns None for a row without a right answer."""

    def process(rows: Any) -> Any:
        return type(rows).from_list([converted for row in rows if (converted := convert(row))])

    return process


def _asked(prompt: str, choices: list[str], gold: int) -> Row:
    if not 0 <= gold < len(choices):  # the harness would count it as a wrong answer
        raise ValueError(f"The label {gold} names none of {len(choices)} choices, so the data set has changed")
    return {"prompt": prompt, "choices": choices, "gold": gold}


def macro_f1(pairs: list[tuple[int, int]]) -> float:
    from sklearn.metrics import f1_score

    return float(f1_score(*zip(*pairs, strict=True), average="macro"))


# Portuguese


@_each_row
def exam(row: Row) -> Row | None:
    letters, texts = row["choices"]["label"], row["choices"]["text"]
    if row.get("nullified") or row["answerKey"] not in letters:  # withdrawn by the examiners
        return None
    listed = "".join(f"{letter}) {text.strip()}\n" for letter, text in zip(letters, texts, strict=True))
    return _asked(f"Questão: {row['question'].strip()}\n{listed}Gabarito:", letters, letters.index(row["answerKey"]))


@_each_row
def last_word(row: Row) -> Row | None:
    word = row["last_word"].strip()  # one row has none
    return {"prompt": row["sentence"].strip(), "word": f" {word}"} if word else None


def _yes_or_no(text: str, question: str, label: int) -> Row:
    return _asked(f"{text}\n{question} Sim ou não?\nResposta:", ["Não", "Sim"], label)


@_each_row
def faquad(row: Row) -> Row:
    pair = f"Dúvida: {row['question'].strip()}\nTrecho: {row['answer'].strip()}"
    return _yes_or_no(pair, "O trecho esclarece a dúvida?", row["label"])


@_each_row
def offence(row: Row) -> Row:
    return _yes_or_no(f"Comentário: {row['sentence'].strip()}", "Este comentário ofende alguém?", row["label"])


@_each_row
def hate(row: Row) -> Row:
    return _yes_or_no(f"Mensagem: {row['sentence'].strip()}", "Há discurso de ódio nesta mensagem?", row["label"])


@_each_row
def tweet_sentiment(row: Row) -> Row:
    prompt = f"Mensagem: {row['sentence'].strip()}\nO tom desta mensagem é negativo, neutro ou positivo?\nResposta:"
    return _asked(prompt, ["Negativo", "Neutro", "Positivo"], ["Negative", "Neutral", "Positive"].index(row["label"]))


# Hindi


@_each_row
def cloze(row: Row) -> Row:
    prompt = f"{row['question'].strip().replace('<MASK>', '____')}\nरिक्त स्थान में क्या आएगा?\nउत्तर:"
    return _asked(prompt, row["options"], row["options"].index(row["answer"]))


@_each_row
def cause_or_effect(row: Row) -> Row:
    link = {"cause": "क्योंकि", "effect": "इसलिए"}[row["question"]]
    choices = [row["choice1"].strip(), row["choice2"].strip()]
    return _asked(f"{row['premise'].strip().rstrip('।.|').rstrip()} {link}", choices, int(row["label"]))


@_each_row
def inference(row: Row) -> Row:
    prompt = f"कथन: {row['premise'].strip()}\nनिष्कर्ष: {row['hypothesis'].strip()}\n"
    prompt += "क्या कथन से यह निष्कर्ष निकलता है? हाँ, शायद या नहीं?\nउत्तर:"
    return _asked(prompt, ["हाँ", "शायद", "नहीं"], int(row["label"]))  # entailment, neutral, contradiction


@_each_row
def review_sentiment(row: Row) -> Row:
    prompt = f"समीक्षा: {row['text'].strip()}\nयह समीक्षा नकारात्मक है, तटस्थ है या सकारात्मक?\nउत्तर:"
    return _asked(prompt, ["नकारात्मक", "तटस्थ", "सकारात्मक"], row["label"])


@_each_row
def milu(row: Row) -> Row:
    listed = "".join(f"{letter}) {row[f'option{number}']}\n" for number, letter in enumerate("ABCD", 1))
    gold = int(row["target"].removeprefix("option")) - 1
    return _asked(f"प्रश्न: {row['question'].strip()}\n{listed}उत्तर:", list("ABCD"), gold)
