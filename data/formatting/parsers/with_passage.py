"""Turn generate.py's instructions into prompts, with the passage after each whose variant has `with_passage`."""

from typing import Any


def parse(row: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    made = row["metadata"]
    text = f"{row['text']}\n\n{made['input'].strip()}" if made.get("with_passage") else row["text"]
    about = {"instruction": text, "passage": made["input"], "document_id": made["source_id"], "kind": made.get("kind")}
    return {"id": row["id"], "text": text, "metadata": about}
