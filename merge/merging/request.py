"""From flags or a YAML file to one mergekit document. mergekit itself passes over keys that it does not know."""

import argparse
import copy
import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from llm_foundry.shared.utils.config import check_keys, convert
from llm_foundry.shared.utils.errors import UserError, suggest

CHAT_VECTOR = "chat_vector"  # the only one that is not mergekit's
METHODS = ("linear", "slerp", "task_arithmetic", "ties", "dare", "dare_ties", "dare_linear", CHAT_VECTOR)
DTYPES = ("float32", "bfloat16", "float16")
KEYS = ["merge_method", "models", "slices", "base_model", "parameters"]
KEYS += ["dtype", "out_dtype", "tokenizer_source", "tokenizer", "chat_template"]
_SPARSE, _DEFAULT_DENSITY = ("ties", "dare_ties", "dare_linear"), 0.5
_NUMBER = re.compile(r"-?\d*\.?\d+")

Table = dict[str, Any]


@dataclass(frozen=True)
class MergeRequest:
    """A merge as the user asked for it, checked for its form."""

    document: Table
    """In mergekit's terms. `dtype` is the result's, and `tokenizer_source` has moved into `tokenizer`."""
    checkpoint: Path | None
    """Its last steps are the document's models, which have no names yet."""
    seed: int
    download_only: bool


def read_request(args: argparse.Namespace) -> MergeRequest:
    where = str(args.config or "The merge")
    document = {key: value for key, value in copy.deepcopy(args.sections).items() if value is not None}
    from_flags = "merge_method" not in document
    method = args.method or convert(document.get("merge_method", "linear"), str, f"{where}: merge_method")
    document["merge_method"] = method = "dare_ties" if method == "dare" else method
    if bool(args.checkpoint) != bool(args.last) or (args.checkpoint and args.models):
        raise UserError("--checkpoint and --last go together, and replace --models.")
    if names := args.models or [""] * (args.last or 0):
        document.pop("slices", None)
        document["models"] = names
    if args.base_model:
        document["base_model"] = args.base_model
    _check_form(document, where)
    _resolve_dtype(document, args.dtype, where)
    _resolve_tokenizer(document, args.tokenizer_source, where)
    if method == CHAT_VECTOR:
        _resolve_chat_vector(document, args.weights, where)
    elif args.weights:
        _apply_weights(document, args.weights)
    if from_flags:
        _apply_defaults(document)
    if args.density is not None:
        if method not in _SPARSE:
            raise UserError(f"--density is for TIES and DARE, and the method is {method}.")
        for table in iter_parameters(document):
            table.pop("density", None)
        document["parameters"]["density"] = args.density
    return MergeRequest(document, args.checkpoint, args.seed, args.download_only)


def list_model_groups(document: Table) -> list[list[Table]]:
    """Return each list of models that are merged with each other."""
    return [document["models"]] if "models" in document else [each["sources"] for each in document["slices"]]


def iter_parameters(document: Table) -> Iterator[Table]:
    for owner in chain([document], document.get("slices", ()), *list_model_groups(document)):
        yield owner["parameters"]


def map_model_names(document: Table, rename: Callable[[str, list[Any]], Any]) -> Table:
    """Replace each mention of a model. `rename` also gets what it returned for the earlier ones of the same list."""
    document = copy.deepcopy(document)
    for group in list_model_groups(document):
        for number, entry in enumerate(group):
            entry["model"] = rename(entry["model"], [earlier["model"] for earlier in group[:number]])
    places = [(owner, "base_model") for owner in (document, *document.get("slices", ()))]
    if (tokenizer := document.get("tokenizer", {})).get("source") not in ("base", "union"):
        places.append((tokenizer, "source"))
    for token in tokenizer.get("tokens", {}).values():
        places.append((token["source"], "model") if isinstance(token.get("source"), dict) else (token, "source"))
    for owner, key in places:
        if owner.get(key):
            owner[key] = rename(owner[key], [])
    return document


def _parse_table(value: Any, keys: tuple[str, ...] | None, where: str) -> Table:
    if not isinstance(value, dict):
        raise UserError(f"{where} must hold keys with values, not {value!r}.")
    check_keys(value, value if keys is None else keys, where)
    return {key: item for key, item in value.items() if item is not None}


def _parse_parameters(owner: Table, where: str) -> Table:
    """Return a table's parameters. mergekit takes a quoted number for a number, so our checks must too."""
    table = _parse_table(owner.get("parameters", {}), None, f"{where}: parameters")
    quoted = (key for key, value in table.items() if isinstance(value, str) and _NUMBER.fullmatch(value))
    return table | {key: float(table[key]) for key in quoted}


def _parse_entries(values: Any, keys: tuple[str, ...], where: str) -> list[Table]:
    """Return a list of tables, each with `parameters` and with the first of `keys`. A bare name is a model."""
    if not isinstance(values, list) or not values:
        raise UserError(f"{where} must be a list with at least one entry.")
    given = [{"model": value} if isinstance(value, str) else value for value in values]
    tables = [_parse_table(table, (*keys, "parameters"), where) for table in given]
    for table in tables:
        if keys[0] not in table:
            raise UserError(f"{where}: an entry lacks the key '{keys[0]}'.")
        table["parameters"] = _parse_parameters(table, where)
    return tables


def _check_form(document: Table, where: str) -> None:
    if ("models" in document) == ("slices" in document):
        raise UserError("Give --models, --checkpoint, or a --config with either models or slices.")
    document["parameters"] = _parse_parameters(document, where)
    if "models" in document:
        document["models"] = _parse_entries(document["models"], ("model",), f"{where}: models")
    else:
        document["slices"] = _parse_entries(document["slices"], ("sources", "base_model"), f"{where}: slices")
    for each in document.get("slices", ()):
        each["sources"] = _parse_entries(each["sources"], ("model", "layer_range"), f"{where}: sources")
        for source in each["sources"]:
            convert(source.get("layer_range"), tuple[int, int], f"{where}: layer_range")
    _check_names({key: document[key] for key in document.keys() - {"tokenizer"}}, where)


def _check_names(document: Table, where: str) -> None:
    map_model_names(document, lambda name, _: convert(name, str, f"{where}: a model"))


def _resolve_dtype(document: Table, flag: str | None, where: str) -> None:
    given = [flag, document.pop("out_dtype", None), document.pop("dtype", None)]
    if dtype := next((str(each).removeprefix("torch.") for each in given if each), None):
        if dtype not in DTYPES:
            raise UserError(f"{where}: dtype cannot be '{dtype}'. {suggest(dtype, DTYPES)}")
        document["dtype"] = dtype


def _resolve_tokenizer(document: Table, flag: str | None, where: str) -> None:
    source = document.pop("tokenizer_source", None)
    if not (source := flag or source) and "tokenizer" not in document:
        return
    where = f"{where}: tokenizer"
    table = _parse_table(document.get("tokenizer", {}), ("source", "tokens", "pad_to_multiple_of"), where)
    table["source"] = convert(source or table.get("source", "union"), str, f"{where}: source")
    names = [os.path.normpath(entry["model"]) for entry in list_model_groups(document)[0]]
    if table["source"] == "base" and "base_model" not in document and "base" in names:
        table["source"] = "./base"  # the folder, where mergekit's word would mean the first model
    tokens = _parse_table(table.get("tokens", {}), None, f"{where}: tokens")
    keys = ("source", "force")
    table["tokens"] = {str(key): _parse_table(value, keys, f"{where}: {key}") for key, value in tokens.items()}
    document["tokenizer"] = table
    _check_names(document, where)


def _resolve_chat_vector(document: Table, weights: list[float] | None, where: str) -> None:
    entries = document.get("models", [])
    if len(entries) != 2 or not entries[0]["model"] or "base_model" not in document:
        raise UserError(f"{CHAT_VECTOR} takes --base-model BASE --models ADAPTED INSTRUCT.")
    if document.keys() & {"tokenizer", "chat_template"}:
        raise UserError(f"{CHAT_VECTOR} takes the adapted model's tokenizer and the instructed model's template.")
    check_keys(document["parameters"], ["weight"], f"{where}: parameters")
    weight, *more = weights or [convert(document["parameters"].get("weight", 1.0), float, f"{where}: weight")]
    if more or not math.isfinite(weight) or any(entry["parameters"] for entry in entries):
        raise UserError(f"{CHAT_VECTOR} takes one weight, that of INSTRUCT - BASE, and none for each model.")
    document["parameters"]["weight"] = weight


def _apply_weights(document: Table, weights: list[float]) -> None:
    entries, method = document.get("models", []), document["merge_method"]
    if len(weights) != len(entries) or not all(map(math.isfinite, weights)):
        raise UserError(f"--weights takes one number for each of the {len(entries)} models.")
    if method in ("linear", "slerp") and math.isclose(sum(weights), 0, abs_tol=1e-6):
        raise UserError(f"--weights add up to 0, and {method} divides by their sum.")
    if method == "slerp":
        on_base = entries[-1]["model"] == document.get("base_model")
        document["parameters"]["t"] = weights[0 if on_base else -1] / sum(weights)
        return
    for entry, weight in zip(entries, weights, strict=True):
        entry["parameters"]["weight"] = weight


def _apply_defaults(document: Table) -> None:
    """Check and complete a merge that flags describe. A file with a merge_method gets mergekit's defaults."""
    method, entries = document["merge_method"], list_model_groups(document)[0]
    if method in ("linear", "slerp"):
        if len(entries) < 2 or (method == "slerp" and len(entries) > 2):
            raise UserError(f"{method} takes {'two' if method == 'slerp' else 'two or more'} models.")
        if document.get("base_model") not in (None, *(entry["model"] for entry in entries)):
            raise UserError(f"{method} takes no --base-model. List all of its models under --models.")
    elif "base_model" not in document:
        raise UserError(f"{method} needs --base-model: the one from which the models were trained.")
    if method in _SPARSE:
        document["parameters"].setdefault("density", _DEFAULT_DENSITY)
