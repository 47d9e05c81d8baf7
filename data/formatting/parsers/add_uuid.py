"""Give each row a UUID, which depends on its content and its place alone. Config: {"key": "uuid"}."""

import json
import uuid
from typing import Any


def validate(config: dict[str, Any]) -> None:
    if config.keys() - {"key"}:
        raise ValueError("its only setting is 'key'")


def parse(row: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    name = json.dumps(row, sort_keys=True)  # a row always has an id, so that equal texts get different UUIDs
    return row | {config.get("key", "uuid"): str(uuid.uuid5(uuid.NAMESPACE_OID, name))}
