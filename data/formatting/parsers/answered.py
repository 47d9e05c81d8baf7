"""Turn answers to the prompts of `with_passage` into conversations, with a judge's verdict if they have one."""

from typing import Any

_KEPT = ("document_id", "kind", "score", "justification", "labels")


def parse(row: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    made = row["metadata"]
    messages = [{"role": "user", "content": made["instruction"]}, {"role": "assistant", "content": row["text"]}]
    return {"id": row["id"], "messages": messages, "metadata": {name: made[name] for name in _KEPT if name in made}}
