"""Turn scored gym rows into conversations, and drop those below a reward. Config: {"minimum": 1}."""

from typing import Any

from llm_foundry.shared.inputs.records import get_field, to_number


def validate(config: dict[str, Any]) -> None:
    if config.keys() - {"minimum"} or to_number(config.get("minimum", 1)) is None:
        raise ValueError("it takes a number as 'minimum'")


def parse(row: dict[str, Any], config: dict[str, Any]) -> dict[str, Any] | None:
    if float(row["reward"]) < (to_number(config.get("minimum", 1)) or 0):
        return None
    question, answer = {"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}
    if reasoning := get_field(row, "reasoning"):
        answer["reasoning_content"] = reasoning
    about = {name: row[name] for name in ("task", "language", "difficulty", "reward") if name in row}
    metadata = {name: value for name, value in (row.get("metadata") or {}).items() if name != "reasoning"}
    return {"id": row["id"], "messages": [question, answer], "metadata": metadata | about}
