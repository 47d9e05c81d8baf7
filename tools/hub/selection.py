"""Which of a user's files go to the Hub. What is doubtful is left out by name, or stops the upload."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import get_token
from huggingface_hub.utils import filter_repo_objects

from llm_foundry.evals.results.store import ScoreStore
from llm_foundry.shared.models.checkpoints import RECORD
from llm_foundry.shared.stages.integrity import check_files
from llm_foundry.shared.stages.manifest import MANIFEST, STATE_DIR, Manifest, find_manifest, unfinished_error
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.hub import Content, Files, classify_file, get_size
from llm_foundry.shared.utils.logs import find_secret_variables

SEARCHED_BYTES = 16 << 20
_SHORTEST_SECRET = 16  # a shorter value, such as EOS_TOKEN's, may well be in a tokenizer
_SECRET_NAME = re.compile(
    r".*\.(env|pem|key|p12)|\.env\..*|\.netrc|id_(rsa|ecdsa|ed25519)|token|stored_tokens|credentials(\.\w+)?|personal\.conf"
)
_SECRET_TEXT = re.compile(rb"hf_[A-Za-z0-9]{34}\b|-----BEGIN [A-Z ]*PRIVATE KEY-----")
_CLUTTER = re.compile(r"\..*|__pycache__|wandb|logs|slurm-.*\.out")
_CARD = re.compile(r"(readme|licen[cs]e|notice)(\.\w+)?", re.IGNORECASE)
# Among them are raw pages, hashes of rejected texts, and what people asked takedown.py to remove.
_NO_RESULTS = ("rejected/", "milestones/", "abandoned/", "signatures/", "hashes/", "unmatched.txt")
_READ_BY_MANIFEST = ("tokens", "split", "documents", "packed")
_OF_AN_EVALUATION = ("entries", "results", "logs")  # its folder grows, so it has no .foundry/ and no list of files
_BENCHMARK_ITEMS = {  # by script, the files that quote questions and right answers
    "evals/run.py": re.compile(r"results/.*\.jsonl\.gz"),
    "evals/report.py": re.compile(r"comparison-\d+\.(md|jsonl)"),
}


def filter_names(names: Sequence[str], include: Sequence[str] | None, exclude: Sequence[str] | None) -> list[str]:
    """Apply the Hub's own patterns, in which `*` also matches slashes."""
    return list(filter_repo_objects(names, allow_patterns=list(include or "*"), ignore_patterns=list(exclude or ())))


@dataclass
class UploadSelection:
    """The files to upload, by their names in the repository, and those that are left out."""

    include: Sequence[str] | None = None
    exclude: Sequence[str] | None = None
    public: bool = False
    files: dict[str, Content] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)

    def add(self, path: Path) -> None:
        """Take a folder's content, or a file under its own name."""
        if not path.exists():
            raise UserError(f"{path}: no such file or folder.")
        real = path.resolve()
        if STATE_DIR in real.parts:
            raise UserError(f"{path} lies in a stage's {STATE_DIR}, which is never uploaded.")
        for parent in real.parents:
            if manifest := find_manifest(parent):
                own = [name for name in manifest["files"] if (parent / name).is_relative_to(real)]
                check_files(manifest, parent, own)
            elif (parent / STATE_DIR).is_dir():
                raise unfinished_error(parent)
        found = dict(self._walk_folder(path, "", real)) if path.is_dir() else {path.name: path}
        for name in filter_names(list(found), self.include, self.exclude):
            if name in self.files:
                raise UserError(f"Two inputs would both become {name}. Upload each with its own --path-in-repo.")
            self.files[name] = found[name]

    def _walk_folder(self, folder: Path, prefix: str, top: Path) -> Iterator[tuple[str, Content]]:
        if manifest := find_manifest(folder):
            yield from self._walk_stage(folder, manifest, prefix, top)
            return
        if (folder / STATE_DIR).exists() or all((folder / name).is_dir() for name in _OF_AN_EVALUATION):
            raise unfinished_error(folder)
        if (folder / RECORD).exists() and (folder / "state").is_dir():
            raise UserError(f"{folder} is a checkpoint, with optimizer state. Use --checkpoints, or --exclude it.")
        for path in sorted(folder.iterdir()):
            name = prefix + path.name
            if _CLUTTER.fullmatch(path.name) or (path.is_symlink() and path.is_dir()):
                self.left_out.append(name)
            elif path.is_file():
                yield name, path
            elif len(filter_names([name, f"{name}/"], None, self.exclude)) < 2:  # excluded, so it may be unfinished
                continue
            elif path.is_dir():
                yield from self._walk_folder(path, f"{name}/", top)
            else:
                raise UserError(f"{path} is a broken link, or no regular file. Restore it, or --exclude it.")

    def _walk_stage(self, root: Path, manifest: Manifest, prefix: str, top: Path) -> Iterator[tuple[str, Content]]:
        check_files(manifest, root, manifest["files"])
        names = [name for name in manifest["files"] if not name.startswith(_NO_RESULTS)]
        names += ScoreStore(root).list_current_files() if manifest["kind"] == "scores" else []
        names += [path.name for path in root.iterdir() if _CARD.fullmatch(path.name) and path.is_file()]
        names += [MANIFEST] * (manifest["kind"] in _READ_BY_MANIFEST)
        taken = {STATE_DIR, *(name.split("/")[0] for name in names)}
        self.left_out += [prefix + name for name in sorted(os.listdir(root)) if name not in taken]
        private = _BENCHMARK_ITEMS.get(manifest["script"]) if self.public else None
        for name in names:
            if private and private.fullmatch(name):
                self.left_out.append(prefix + name)
                continue
            path = root / name
            yield prefix + name, _strip_manifest(path.parent, top) if path.name == MANIFEST else path


def _strip_manifest(folder: Path, top: Path) -> bytes:
    """Return a manifest, without which tokens cannot be read, less what it says of other files and paths."""
    manifest = find_manifest(folder) or {}
    manifest.pop("passed_over", None)
    for store in manifest.get("stores", ()):
        if not (folder / store["path"]).resolve().is_relative_to(top):
            raise UserError(
                f"{folder} is only an index into {store['path']}. Upload a folder that holds both, or the output of "
                "pack.py --materialize."
            )
    return json.dumps(manifest | {"command": ""}, indent=2).encode()


def refuse_secrets(files: Files) -> None:
    """Look for the user's own secrets, and outside data, where web text may quote one, for anything shaped like one."""
    own = {f"the value of {name}": value for name, value in find_secret_variables().items()}
    own["your Hub token"] = get_token() or ""
    for name, content in files.items():
        found = ["a secret, by its name"] if _SECRET_NAME.fullmatch(name.rpartition("/")[2].lower()) else []
        if get_size(content) <= SEARCHED_BYTES:
            text = content if isinstance(content, bytes) else content.read_bytes()
            long_enough = {what: value for what, value in own.items() if len(value) >= _SHORTEST_SECRET}
            found += [what for what, value in long_enough.items() if os.fsencode(value) in text]
            found += ["a token or a private key"] if not classify_file(name) and _SECRET_TEXT.search(text) else []
        if found:
            raise UserError(f"{name} holds {found[0]}. Remove that, or --exclude the file.")
