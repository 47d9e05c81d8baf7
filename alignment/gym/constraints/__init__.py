"""The 25 constraints of the instructions task, under IFEval's names and with its arguments."""

from typing import Any

from llm_foundry.alignment.gym.constraints import counts, framing, keywords, layout, letters
from llm_foundry.alignment.gym.constraints.base import Constraint
from llm_foundry.shared.utils.config import build
from llm_foundry.shared.utils.errors import UserError, suggest

_MODULES = (keywords, letters, counts, layout, framing)  # this order, and that within each, decides what a seed draws
CONSTRAINTS: dict[str, type[Constraint]] = {
    kind.name: kind for module in _MODULES for kind in Constraint.__subclasses__() if kind.__module__ == module.__name__
}


def parse_constraint(values: Any) -> Constraint:
    """Take a constraint's `name` and its arguments. Null ones, which IFEval's rows have, are left out."""
    name = values.get("name") if isinstance(values, dict) else None
    if not isinstance(name, str) or name not in CONSTRAINTS:
        raise UserError(f"There is no constraint '{name}'. {suggest(str(name), CONSTRAINTS)}".strip())
    return build(CONSTRAINTS[name], {key: v for key, v in values.items() if key != "name" and v is not None}, name)
