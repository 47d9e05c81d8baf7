"""Resolves import_tokens.py's `--input` to the files that hold ids."""

import glob
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from llm_foundry.data.tokenization.imports.arrays import list_companions
from llm_foundry.shared.inputs.sources import guess_format
from llm_foundry.shared.stages.integrity import check_files
from llm_foundry.shared.stages.manifest import STATE_DIR, find_manifest, unfinished_error
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import escape_glob, read_json
from llm_foundry.shared.utils.logs import log

ARRAYS = (".ds", ".bin", ".npy")
_FORMATS = ".parquet, .arrow, .jsonl, .ds, .bin or .npy"
_COMPANION = re.compile(r"(.*\.ds)\.(?:index|loss|metadata)|(.*)\.idx")
_HELD_OUT = re.compile(r"(?<![a-z])(?:val|valid|validation|dev|eval|test)(?![a-z])", re.IGNORECASE)


def list_token_files(specs: Sequence[str], output: Path) -> list[Path]:
    given = [path for spec in specs for path in _expand(spec)]
    files = [file for path in given for file in (_list_input_folder(path, output) if path.is_dir() else [path])]
    if twice := [path for path, count in Counter(map(Path.resolve, files)).items() if count > 1]:
        raise UserError(f"{twice[0]} is given twice in --input, which would double its tokens.")
    files = _without_companions(files)
    for path in files:
        if not path.is_file():
            raise UserError(f"{path}: no such file.")
        if not _get_format(path):
            raise UserError(f"{path} is no {_FORMATS} file.")
        if path.suffix == ".ds" and (path.parent.parent / STATE_DIR).is_dir() and path.parent.name == "data":
            raise UserError(f"{path} is part of a token store already. Give pack.py that folder.")
        if path.suffix == ".npy" and (mask := path.with_name("label_mask.npy")).exists():
            raise UserError(f"{mask} belongs to padded rows of unknown length. Encode the conversations instead.")
    return files


def _get_format(path: Path) -> str | None:
    if path.suffix.lower() in ARRAYS:
        return path.suffix.lower()
    return kind if (kind := guess_format(path.name)) in ("parquet", "arrow", "jsonl") else None


def _expand(spec: str) -> list[Path]:
    if "://" in spec:
        raise UserError(f"{spec} is not on a mounted file system. Download it first, as with tools/download.py.")
    path = Path(spec).expanduser()
    for found in (path, Path(f"{path}.bin")):  # Megatron names its two files by their prefix
        if found.exists():
            return [found]
    if not (matches := sorted(glob.glob(escape_glob(str(path)), recursive=True))):
        raise UserError(f"{spec}: no such file or folder.")
    return list(map(Path, matches))


def _without_companions(paths: list[Path]) -> list[Path]:
    """An index stands for its array, so that an array that is missing is noticed."""
    matches = ((path, _COMPANION.fullmatch(path.name)) for path in paths)
    files = dict.fromkeys(path.with_name(found[1] or f"{found[2]}.bin") if found else path for path, found in matches)
    companions = {each for path in files for each in list_companions(path).values()}
    return [path for path in files if path not in companions]


def _list_input_folder(folder: Path, output: Path) -> list[Path]:
    files = _without_companions(list(_walk(folder, output.resolve())))
    if not files:
        raise UserError(f"{folder} holds no {_FORMATS} file.")
    if len(examples := {_get_format(path): str(path) for path in files}) > 1:
        raise UserError(
            f"{folder} holds several formats: {', '.join(examples.values())}. Give the files that you mean."
        )
    splits = {tuple(_HELD_OUT.findall(str(path.relative_to(folder)))): path for path in files}
    if len(splits) > 1:
        held_out = splits[max(splits, key=len)]
        raise UserError(f"{held_out} seems to be held out from the rest of {folder}. Give the files that you mean.")
    return files


def _walk(folder: Path, output: Path) -> Iterator[Path]:
    if manifest := find_manifest(folder):
        if "tokenizer" in manifest or manifest["kind"] == "split":
            raise UserError(f"{folder} is the output of {manifest['script']}, and needs no import.")
        check_files(manifest, folder, manifest["files"])
    elif (folder / STATE_DIR).exists() and folder.resolve() != output:
        raise unfinished_error(folder)
    if (folder / "dataset_dict.json").exists():
        if not (folder / "train").is_dir():
            raise UserError(f"{folder} has no split 'train'. Give the folder of the split that you mean.")
        log.info(f"{folder}: reading the split 'train' alone.")
        yield from _walk(folder / "train", output)
    elif (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
        # Cache files of `datasets` lie beside these, and would repeat the rows.
        yield from (folder / entry["filename"] for entry in read_json(folder / "state.json")["_data_files"])
    else:
        for path in sorted(each for each in folder.iterdir() if not each.name.startswith(".")):
            if path.is_dir():
                yield from () if path.resolve() == output else _walk(path, output)
            elif _get_format(path) or _COMPANION.fullmatch(path.name):
                yield path
