"""Config files: reading them, overriding their keys, and checking them against dataclasses."""

import dataclasses
import functools
import gzip
import json
import math
import re
import tomllib
import zlib
from collections.abc import Iterable, Mapping
from enum import EnumType
from itertools import chain
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from llm_foundry.shared.utils.decoding import UTF8, detect_bom, detect_encoding
from llm_foundry.shared.utils.errors import UserError, suggest
from llm_foundry.shared.utils.logs import log

MAX_CONFIG_BYTES = 16 << 20
MAX_NESTING = 100
MAX_YAML_VALUES = 1 << 20
_TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep"
# tomllib's memory grows with the square of a key's parts.
_LONG_TOML_KEY = re.compile(
    rf"""^[ \t\[]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{MAX_NESTING}}}""", re.M
)
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}

T = TypeVar("T")


def read_config(path: Path) -> dict[str, Any]:
    """Read a TOML, YAML or JSON file, which may be gzipped."""
    return parse_config(_read_bytes(path), Path(path.name.lower().removesuffix(".gz")).suffix, str(path))


def read_text(path: Path) -> str:
    """Read a short text that a user wrote, such as a prompt."""
    return _decode(_read_bytes(path), str(path))


def _read_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise UserError(f"{path}: no such file.")
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is cut short or damaged ({error}). Fetch it again.") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise UserError(f"{path} is larger than {MAX_CONFIG_BYTES >> 20} MiB, the limit for a config file.")
    return content


def _decode(content: bytes, origin: str) -> str:
    encoding = detect_encoding(content)
    if encoding != UTF8 and not detect_bom(content):
        log.warning(f"{origin} is not UTF-8, and is read as {encoding}. If that is wrong, save it as UTF-8.")
    try:
        return content.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{origin}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None


def parse_config(content: bytes, suffix: str, origin: str) -> dict[str, Any]:
    import yaml

    text = _decode(content, origin)
    try:
        if suffix == ".toml":
            if _LONG_TOML_KEY.search(text):
                raise RecursionError
            values = tomllib.loads(text)
        elif suffix in (".yaml", ".yml"):
            # Stock YAML would read Norwegian's `no` as false, and 1e-3 as text.
            values = load_yaml(text, _yaml_loader()) or {}
        elif suffix == ".json":
            values = json.loads(text)
        else:
            raise UserError(f"{origin}: the name of a config file ends in .toml, .yaml, .yml or .json.")
        _check_nesting(values)
    except RecursionError:
        raise UserError(f"{origin}: {_TOO_DEEP}.") from None
    except (ValueError, yaml.YAMLError) as error:
        kind = "YAML" if suffix == ".yml" else suffix[1:].upper()
        raise UserError(f"{origin} is not valid {kind}: {describe_syntax_error(error, text)}") from None
    if not isinstance(values, dict):
        raise UserError(f"{origin} must hold keys with values, not a {type(values).__name__}.")
    return values


def describe_syntax_error(error: Exception, text: str) -> str:
    """Return a parser's message in one line. Text from a web page has no-break spaces, which no editor shows."""
    message = re.sub(r":\n {4}.*\n +\^", "", str(error))  # YAML quotes the line, which may hold a secret
    message = " ".join(message.split()).replace(' in "<unicode string>",', " at")
    if (place := text.find("\xa0")) < 0:
        return message
    line = text.count("\n", 0, place) + 1
    return f"{message}. Line {line} has a no-break space, which does not count as a space."


def _check_nesting(value: Any, depth: int = 0) -> None:
    if isinstance(value, dict | list):
        if depth > MAX_NESTING:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_nesting(item, depth + 1)


def load_yaml(text: str, loader_class: Any) -> Any:
    """Load a document, unless its aliases would make it huge or endless. Raises `yaml.YAMLError`."""
    import yaml

    @functools.cache
    def size(node: Any) -> tuple[int, int]:
        """Count values and characters."""
        if isinstance(node, yaml.ScalarNode):
            return 1, len(node.value)
        parts = [*map(size, chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value)]
        return 1 + sum(values for values, _ in parts), sum(characters for _, characters in parts)

    loader = loader_class(text)
    try:
        if (root := loader.get_single_node()) is None:
            return None
        if size(root)[0] > MAX_YAML_VALUES or size(root)[1] > MAX_CONFIG_BYTES:
            limit = f"{MAX_YAML_VALUES:,} values or {MAX_CONFIG_BYTES >> 20} MiB"
            raise yaml.YAMLError(f"with its aliases written out, it is above the limit of {limit}")
        return loader.construct_document(root)
    except RecursionError:
        raise yaml.YAMLError(_TOO_DEEP) from None


def _yaml_loader() -> Any:
    """Return a YAML loader that types scalars as JSON does, and refuses a key that is given twice."""
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    raise ValueError(f"line {key.start_mark.line + 1} repeats the key '{key.value}'")
                seen.add(str(key.value))
            return super().construct_mapping(node, deep)

    Loader.yaml_implicit_resolvers = {}
    for tag, pattern in {
        "null": r"~|null|",
        "bool": r"true|false|True|False",
        "merge": r"<<",
        "int": r"-?(0|[1-9][0-9]*(_[0-9]{3})*)",  # 2024_01_15 is a name
        "float": r"-?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
    }.items():
        Loader.add_implicit_resolver(f"tag:yaml.org,2002:{tag}", re.compile(f"^({pattern})$"), None)
    return Loader


def apply_overrides(values: dict[str, Any], assignments: Iterable[str]) -> None:
    """Apply `section.key=value` assignments. A value is TOML, or else plain text."""
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        *sections, key = name.strip().split(".")
        if not (equals and sections and key):
            raise UserError(f"--set {assignment}: write it as section.key=value.")
        table = values
        for section in sections:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise UserError(f"--set {assignment}: '{section}' is not a section.")
        try:
            table[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            table[key] = {"True": True, "False": False, "None": None, "null": None}.get(text, text)


def override_sections(sections: dict[str, Any], assignments: Iterable[str], known: Iterable[str], where: str) -> None:
    """Apply a trainer's `--set`, and check that its config then holds known sections alone."""
    apply_overrides(sections, assignments)
    check_keys(sections, known, "--set")
    for name, table in sections.items():
        if not isinstance(table, dict):
            raise UserError(f"{where}: [{name}] must be a section.")


def check_keys(values: Mapping[str, Any], known: Iterable[str], where: str) -> None:
    known = list(known)
    for key in values:
        if key not in known:
            raise UserError(f"{where}: unknown key '{key}'. {suggest(str(key), known)}".strip())


def build(kind: type[T], values: Any, where: str) -> T:
    """Make a dataclass from a config's table, refusing unknown keys, missing keys and wrong types."""
    if not isinstance(values, dict):
        raise UserError(f"{where} must hold keys with values, not {values!r}.")
    types = get_type_hints(kind)
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    check_keys(values, (field.name for field in fields), where)
    for field in fields:
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise UserError(f"{where}: the key '{field.name}' is missing.")
    return kind(**{key: convert(value, types[key], f"{where}: {key}") for key, value in values.items()})


def convert(value: Any, kind: Any, where: str) -> Any:
    """Return `value` as the annotated type `kind`, or say why it is not one."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType) and len(wanted := [each for each in arguments if each is not NoneType]) == 1:
        return None if value is None else convert(value, wanted[0], where)
    if origin in (list, tuple):
        if not isinstance(value, list) or (origin is tuple and len(value) != len(arguments)):
            size = f" of {len(arguments)}" if origin is tuple else ""
            raise UserError(f"{where} must be a list{size}, not {value!r}.")
        kinds = arguments if origin is tuple else arguments * len(value)
        return origin(convert(item, item_kind, where) for item, item_kind in zip(value, kinds, strict=True))
    is_number = type(value) in (int, float) and math.isfinite(value)
    if kind in (int, float) and is_number and kind(value) == value:
        return kind(value)
    if kind is bool and isinstance(value, str) and value.lower() in ("yes", "on", "true", "no", "off", "false"):
        return value.lower() in ("yes", "on", "true")
    check_type(value, kind, where)
    return value


def check_type(value: Any, kind: Any, where: str) -> None:
    """Refuse a value that is not, as it stands, of the annotated type `kind`."""
    kinds = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    # transformers annotates `SomeEnum | str`, and takes only the enum's values.
    enums: list[Any] = [each for each in kinds if isinstance(each, EnumType)]
    choices = [member.value for each in enums for member in each]
    if value in choices if choices else any(_has_type(value, each) for each in kinds):
        return
    choices += [choice for each in kinds if get_origin(each) is Literal for choice in get_args(each)]
    if choices:
        raise UserError(f"{where} cannot be {value!r}. {suggest(str(value), choices)}")
    names = (_TYPE_NAMES.get(each) or f"a {getattr(each, '__name__', each)}" for each in kinds if each is not NoneType)
    raise UserError(f"{where} must be {' or '.join(names)}, not {value!r}.")


def _has_type(value: Any, kind: Any) -> bool:
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if get_origin(kind) is list:
        return isinstance(value, list) and all(_has_type(item, get_args(kind)[0]) for item in value)
    if get_origin(kind) is dict and get_args(kind):
        return isinstance(value, dict) and all(_has_type(item, get_args(kind)[1]) for item in value.values())
    if kind is float:
        return type(value) in (int, float) and math.isfinite(value)
    return kind is Any or type(value) is (get_origin(kind) or kind)


def diff_settings(old: Any, new: Any, name: str = "") -> list[str]:
    """List the keys in which two nested settings differ, as `key: old -> new`."""
    if isinstance(old, dict) and isinstance(new, dict):
        keys = sorted(old.keys() | new.keys())
        return [line for key in keys for line in diff_settings(old.get(key), new.get(key), f"{name}.{key}")]
    if json.dumps(old) == json.dumps(new):
        return []
    return [f"{name.lstrip('.')}: {json.dumps(old)[:80]} -> {json.dumps(new)[:80]}"]
