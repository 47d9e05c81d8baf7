"""The flags that scripts share. Each group fills an options class that library code takes."""

import argparse
import codecs
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from llm_foundry.shared.chats.templates import TEMPLATE_NAMES
from llm_foundry.shared.executors.options import TaskOptions
from llm_foundry.shared.inputs.options import InputOptions
from llm_foundry.shared.stages.options import OutputOptions
from llm_foundry.shared.utils.decoding import AUTO
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.units import parse_duration, parse_memory

T = TypeVar("T")


def at_least(minimum: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.replace("_", "").isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of {minimum} or more")
        return int(text)

    return whole_number


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number above 0")
    return float(text)


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a share between 0 and 1")
    return float(text)


def encoding(text: str) -> str:
    if text == AUTO:
        return text
    try:
        "".encode(text)
    except LookupError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a text encoding, such as cp1252") from None
    return codecs.lookup(text).name


def local_path(text: str) -> Path:
    if "://" in text or not text:
        raise argparse.ArgumentTypeError(f"'{text}' is not a path on a mounted file system")
    return Path(text).expanduser()


def path_or_url(text: str) -> Path | str:
    return text if "://" in text else local_path(text)


def add_input_flags(parser: argparse.ArgumentParser, required: bool = True, expects: str = "text") -> None:
    parser.set_defaults(expects=expects)
    what = "files, folders, globs, URLs or hf://datasets/OWNER/NAME; IN:0-50 is the first half of IN"
    parser.add_argument("--input", nargs="+", required=required, help=what)
    add = parser.add_argument_group("reading").add_argument
    add("--text-key", default=InputOptions.text_key, metavar="KEY", help="the field that holds the text")
    add("--id-key", default=InputOptions.id_key, metavar="KEY", help="the field that holds the id, if any")
    what = "what one document is in a plain text file"
    add("--split-text", choices=["file", "paragraph", "line"], default=InputOptions.split_text, help=what)
    add("--encoding", type=encoding, default=InputOptions.encoding, help="of files without a byte-order mark")
    add("--subset", help="of a Hub data set")
    add("--split", help="of a Hub data set or a saved one; train if not given")
    what = "fail if more of a file's records cannot be read"
    add("--max-malformed", type=share, default=InputOptions.max_malformed, metavar="SHARE", help=what)
    add_file_flags(add)


def add_file_flags(add: Callable[..., Any]) -> None:
    add("--skip-damaged", action="store_true", help="count a cut or corrupt file and go on, instead of failing")
    add_download_flag(add)


def add_download_flag(add: Callable[..., Any]) -> None:
    add("--download-only", action="store_true", help="fetch what this command needs offline, then stop")


def add_token_input_flag(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("--input", nargs="+", required=True, help=f"{what}; IN:0-50 is the first half of IN")


def add_output_flags(
    parser: argparse.ArgumentParser,
    what: str,
    *,
    rejects: bool = False,
    appends: bool = False,
    urls: bool = False,
    sample: bool = False,
    required: bool = True,
) -> None:
    kind: Callable[[str], object] = path_or_url if urls else local_path
    parser.add_argument("--output", type=kind, required=required, help=what + ", or its fsspec URL" * urls)
    add = parser.add_argument_group("writing").add_argument
    add("--overwrite", action="store_true", help="replace results that other settings or inputs made")
    add("--dry-run", action="store_true", help="check the command and print its settings; write nothing")
    if appends:
        add("--append", action="store_true", help="add the input files that a finished output lacks")
    if rejects:
        default = "sample" if sample else OutputOptions.keep_rejected
        which = "which rejected records to save; all are counted"
        add("--keep-rejected", choices=["all", "sample", "none"], default=default, help=which)


def add_cluster_flag(parser: Any) -> None:
    parser.add_argument("--cluster", metavar="NAME", help="a profile in shared/clusters/; detected if not given")


def add_request_flags(parser: Any, *, nodes: bool = False, gpus: bool = False) -> None:
    add = parser.add_argument
    add("--partition", metavar="NAME", help="without it, the profile's first that fits")
    add("--time", type=parse_duration, help="a job's limit, such as 8h, 90m or 2-00:00:00")
    if nodes:
        add("--nodes", type=at_least(1), metavar="N")
    if gpus:
        add("--gpus", type=at_least(0), metavar="N", help="on each of a job's nodes")
    add("--cpus", type=at_least(1), metavar="N", help="on each of a job's nodes")
    add("--memory", type=parse_memory, metavar="SIZE", help="on each of a job's nodes, such as 16G")


def add_wait_flag(parser: Any, default: bool) -> None:
    parser.add_argument("--wait", action=argparse.BooleanOptionalAction, default=default, help="for Slurm's jobs")


def add_task_flags(parser: argparse.ArgumentParser, *, one_task: bool = False, gpus: bool = False) -> None:
    note = "This stage is one task. On Slurm it is one job, and the other executors run it here."
    parser.set_defaults(one_task=one_task)
    group = parser.add_argument_group("running", note if one_task else None)
    add = group.add_argument
    add("--tasks", type=at_least(1), metavar="N", help="shares of the work; results do not depend on it")
    add("--workers", type=at_least(1), metavar="N", help="tasks at once; one per CPU, or at most 16 outside a job")
    add("--executor", choices=["local", "slurm", "ray", "jobs"], default="local", help="where tasks run")
    add_cluster_flag(group)
    add_request_flags(group, gpus=gpus)
    add_wait_flag(group, default=True)
    add("--jobs-folder", metavar="URL", help="storage that Hugging Face Jobs reach, such as hf://buckets/YOU/NAME")
    add("--flavor", default=TaskOptions.flavor, help="the hardware of Hugging Face Jobs")


def add_language_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--language", required=True, help="such as por_Latn, por or pt")


def add_languages_flag(parser: argparse.ArgumentParser, required: bool = True) -> None:
    what = "such as por_Latn, por or pt; several get a folder each"
    parser.add_argument("--language", nargs="+", required=required, help=what + "; all if not given" * (not required))


def add_identifier_flags(parser: argparse.ArgumentParser, usual: str, usual_score: str) -> None:
    add = parser.add_argument
    add("--lid-model", metavar="MODEL", help=f"a fastText file, or fasttext-176 or glotlid to download; {usual}")
    add("--language-score", type=share, metavar="SCORE", help=f"the least to keep; {usual_score}")


def add_source_flag(parser: argparse.ArgumentParser) -> None:
    what = "a name for each --input, which becomes its records' `source`; otherwise from its path, if there are several"
    parser.add_argument("--source", nargs="+", metavar="NAME", help=what)


def add_against_flag(parser: argparse.ArgumentParser, which: str = "with signatures") -> None:
    what = f"earlier outputs {which}; a duplicate of anything that they read is removed too"
    parser.add_argument("--against", nargs="+", type=local_path, metavar="OUTPUT", help=what)


def add_thresholds_flag(parser: argparse.ArgumentParser, otherwise: str = "") -> None:
    what = "FineWeb-2's folder of YAML files, one of them, a JSON bundle keyed by language, or calibrate.py's output"
    otherwise = otherwise or "without it, languages other than English are downloaded once"
    parser.add_argument("--thresholds", type=local_path, metavar="PATH", help=f"{what}; {otherwise}")


def add_token_count_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokenizer", help="a folder or a name on the Hub, with which to count tokens")


def add_chat_template_flag(parser: argparse.ArgumentParser, what: str, default: str | None = None) -> None:
    kinds = f"{', '.join(TEMPLATE_NAMES)}, a Jinja file or a tokenizer's folder"
    parser.add_argument("--chat-template", default=default, metavar="NAME|FILE|FOLDER", help=f"{kinds}; {what}")


def temperature(text: str) -> float:
    if not 0 <= float(text) <= 100:
        raise argparse.ArgumentTypeError(f"'{text}' is not a temperature between 0 and 100")
    return float(text)


def add_temperature_flag(parser: Any, default: float = 0.0) -> None:
    what = "0 is greedy" if default else "0, the default, is greedy"
    parser.add_argument("--temperature", type=temperature, default=default, metavar="T", help=what)


def check_samples(samples: int, temperature: float) -> None:
    if samples > 1 and not temperature:
        raise UserError("At --temperature 0, all --samples would be the same. Raise it, or take one sample.")


def add_seed_flag(parser: argparse.ArgumentParser, what: str, default: int = 0) -> None:
    parser.add_argument("--seed", type=at_least(0), default=default, metavar="N", help=f"fixes {what}")


def options(kind: type[T], args: argparse.Namespace) -> T:
    """Fill a dataclass from the flags that are named like its fields."""
    names = [each.name for each in dataclasses.fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: getattr(args, name) for name in names if hasattr(args, name)})
