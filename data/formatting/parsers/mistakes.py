"""Turn scored gym rows into preference pairs: the row's solution against a completion that missed the full reward."""

from typing import Any


def validate(config: dict[str, Any]) -> None:
    if config:
        raise ValueError("it has no settings")


def parse(row: dict[str, Any], config: dict[str, Any]) -> dict[str, Any] | None:
    if float(row["reward"]) >= 1 or not row["completion"].strip():  # the trainers refuse an empty turn
        return None
    about = {name: row[name] for name in ("task", "language", "difficulty", "reward") if name in row}
    pair = {"prompt": row["prompt"], "chosen": row["solution"], "rejected": row["completion"]}
    return {"id": row["id"], **pair, "metadata": about}
