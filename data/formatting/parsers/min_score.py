"""Keep the rows whose score reaches a minimum, and drop those without one. Config: {"minimum": 3, "key": "score"}."""

from typing import Any

from llm_foundry.shared.inputs.records import get_field, to_number


def validate(config: dict[str, Any]) -> None:
    if config.keys() - {"key", "minimum"} or to_number(config.get("minimum")) is None:
        raise ValueError("it needs a number as 'minimum', and takes a 'key'")


def parse(row: dict[str, Any], config: dict[str, Any]) -> dict[str, Any] | None:
    score = to_number(get_field(row, config.get("key", "score")))
    return row if score is not None and score >= (to_number(config["minimum"]) or 0) else None
