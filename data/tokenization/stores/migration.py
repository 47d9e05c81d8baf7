"""Fingerprints of the first release's outputs, which encoded tags such as <think> as control tokens wherever typed.

Such an output is still right if the input has no such tag, and then keeps its fingerprint. Only the input can tell.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from llm_foundry.shared.chats.encoder import ChatEncoder
from llm_foundry.shared.inputs.records import read_records
from llm_foundry.shared.record_stage import RecordPlan
from llm_foundry.shared.stages.decision import find_stored_job
from llm_foundry.shared.utils.hashes import read_cache, write_cache
from llm_foundry.shared.utils.logs import log

_SETTING = {"typed_tags": "text"}


def plan_with_legacy_tags(
    output: Path, is_released: bool, chats: ChatEncoder, make_plan: Callable[[dict[str, Any]], RecordPlan]
) -> RecordPlan:
    """Return the plan for a folder. `make_plan` takes more settings, and `is_released` says who wrote what is there."""
    stored = find_stored_job(output) or {}
    if _SETTING.items() <= stored.get("settings", {}).items():
        return make_plan(_SETTING)
    plan = make_plan({})
    is_same = all(stored.get(key) == value for key, value in plan.job.identity().items())
    return make_plan(_SETTING) if is_released and is_same and chats.tags and _has_typed_tags(plan, chats) else plan


def _has_typed_tags(plan: RecordPlan, chats: ChatEncoder) -> bool:
    key = sorted(plan.job.unit_keys)
    if key and (found := read_cache("typed-tags", key)) is None:
        log.info("An earlier release made this output. Reading the input once, to see if it spells out control tokens.")
        records = (record for unit in plan.units for record in read_records(unit, plan.reading, None))
        write_cache("typed-tags", key, found := any(chats.has_typed_tags(each.fields or each.text) for each in records))
    return bool(key and found)
