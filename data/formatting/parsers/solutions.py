"""Turn gym rows into conversations, each answered by the row's own solution."""

from typing import Any


def validate(config: dict[str, Any]) -> None:
    if config:
        raise ValueError("it has no settings")


def parse(row: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    question, answer = {"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["solution"]}
    about = {name: row[name] for name in ("task", "language", "difficulty") if name in row}
    return {"id": row["id"], "messages": [question, answer], "metadata": about}
