"""The settings that an options dataclass adds to a fingerprint."""

from collections.abc import Collection
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any


def settings_of(options: Any, without: Collection[str] = ()) -> dict[str, Any]:
    """Return the fields that count, as JSON data. `without` names those that never change a result.

    A field at its default is left out, so that a new option leaves stored outputs finished. That default must do what
    the script did before. The class's `ALWAYS_RECORDED` names the exceptions, whose defaults are free to change.
    """
    always = getattr(options, "ALWAYS_RECORDED", ())
    values = {each: getattr(options, each.name) for each in fields(options) if each.name not in without}
    return {
        each.name: _plain(value) for each, value in values.items() if each.name in always or value != _default(each)
    }


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return settings_of(value)
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return {key: _plain(each) for key, each in value.items()} if isinstance(value, dict) else value
