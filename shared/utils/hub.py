"""Repositories on the Hub, and the one way in which files get there.

An upload keeps no state here. It compares hashes with what the branch holds, so it continues from any machine and
writes nothing into its input.
"""

import argparse
import hashlib
import io
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.hub_limits import wait_out_rate_limits
from llm_foundry.shared.utils.logs import log

FILES_PER_COMMIT = 100
_NAME = re.compile(r"(?:hf://)?(?:(dataset|space|model)s/)?(\w[\w.-]*/\w[\w.-]*)")
_KINDS = {
    "weights": re.compile(r"(.*\.safetensors|pytorch_model.*\.bin)(\.index\.json)?|adapter_config\.json"),
    "data": re.compile(r"(?!metrics\.jsonl$).*\.(jsonl|json(?=\.)|parquet|arrow|csv|tsv|ds)(\.\w+)?"),
}
_SETTINGS = ["chat_template.jinja", "chat_template.json", "generation_config.json"]
_SETTINGS += ["added_tokens.json", "special_tokens_map.json"]
"""transformers loads these too, if they lie beside a model."""

Content = Path | bytes
Files = Mapping[str, Content]
"""By their names in the repository."""


def classify_file(name: str) -> str | None:
    """Tell `weights` and `data`, which loaders find by pattern, from other files."""
    return next((kind for kind, pattern in _KINDS.items() if pattern.fullmatch(name.rpartition("/")[2])), None)


def get_size(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


@dataclass(frozen=True)
class BranchDiff:
    """How a branch differs from the files to upload."""

    branch: str
    to_send: Files
    leftovers: list[str]
    """Earlier weights, settings or data in the same folders, which a loader would mix with the new ones, or prefer."""


@dataclass(frozen=True)
class HubRepo:
    """A repository on the Hugging Face Hub: a model, a data set or a Space."""

    name: str
    kind: str = "model"

    def __str__(self) -> str:
        return self.name if self.kind == "model" else f"hf://{self.kind}s/{self.name}"

    @cached_property
    def api(self) -> Any:
        from huggingface_hub import HfApi

        wait_out_rate_limits()
        return HfApi()

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Turn the client's many kinds of error into one message."""
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError:
            raise UserError(f"{self} is gated. Accept its terms on the Hub, and set HF_TOKEN.") from None
        except errors.RepositoryNotFoundError:
            hint = " A data set is hf://datasets/OWNER/NAME." * (self.kind == "model")
            raise UserError(f"The Hub has no {self}, or HF_TOKEN does not give access to it.{hint}") from None
        except errors.RevisionNotFoundError:
            raise UserError(f"{self} has no such branch, tag or commit.") from None
        except Exception as error:
            if isinstance(error, FoundryError | ImportError) or getattr(error, "errno", None):
                raise
            said = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
                raise UserError(f"The Hub denies access to {self}. Check HF_TOKEN and its rights: {said}.") from None
            raise FoundryError(f"The transfer for {self} failed: {said}. The same command continues it.") from None

    def list_files(self, revision: str) -> dict[str, Any]:
        """Return the client's description of each file, by name."""
        entries = self.api.list_repo_tree(self.name, recursive=True, revision=revision, repo_type=self.kind)
        return {entry.path: entry for entry in entries if hasattr(entry, "blob_id")}

    def list_branches(self, public: bool = False) -> list[str]:
        """List the branches: none if the repository does not exist. A public one is refused, unless `public`."""
        from huggingface_hub.errors import RepositoryNotFoundError

        try:
            private = self.api.repo_info(self.name, repo_type=self.kind).private
        except RepositoryNotFoundError:
            return []
        if not private and not public:
            raise UserError(f"{self} exists and is public. Only tools/upload.py --public writes to such a repository.")
        if private and public:
            log.warning(f"{self} is private, and stays so. Change that in its settings on the Hub.")
        return [branch.name for branch in self.api.list_repo_refs(self.name, repo_type=self.kind).branches]

    def create(self, public: bool = False) -> None:
        self.api.create_repo(self.name, repo_type=self.kind, private=not public, exist_ok=True)

    def diff(self, files: Files, branch: str, exists: bool) -> BranchDiff:
        there = self.list_files(branch) if exists else {}
        with ThreadPoolExecutor(8) as pool:
            same = list(pool.map(lambda name: _is_same(files[name], there.get(name)), files))
        groups = {_get_group(name) for name in files if classify_file(name)}
        weights = [folder for folder, kind in groups if kind == "weights"]
        models = [folder for folder in weights if posixpath.join(folder, "tokenizer_config.json") in files]
        settings = {posixpath.join(folder, name) for folder in models for name in _SETTINGS}
        changed = {name: files[name] for name, is_same in zip(files, same, strict=True) if not is_same}
        stale = [name for name in there if name not in files and (_get_group(name) in groups or name in settings)]
        return BranchDiff(branch, changed, sorted(stale))

    def create_branch(self, branch: str) -> None:
        """Branch from the first commit. From main, it would serve main's weights until its own are there."""
        first = self.api.list_repo_commits(self.name, repo_type=self.kind)[-1].commit_id
        self.api.create_branch(self.name, branch=branch, revision=first, repo_type=self.kind, exist_ok=True)
        self.commit(branch, {}, list(filter(classify_file, self.list_files(branch))))  # of a history that was squashed

    def commit(self, branch: str, files: Files, removed: Sequence[str] = ()) -> None:
        """Send files in batches. A model's go into the last one together, so no commit mixes two models."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        if not files and not removed:
            return
        configs = ("config.json", "manifest.json")
        last = [name for name in files if classify_file(name) == "weights" or name.endswith(configs)]
        others = sorted(files.keys() - set(last), key=lambda name: (classify_file(name) is None, name))
        batches = [others[start : start + FILES_PER_COMMIT] for start in range(0, len(others) or 1, FILES_PER_COMMIT)]
        batches[-1] += last
        for number, batch in enumerate(batches, 1):
            operations: list[Any] = [CommitOperationAdd(name, files[name]) for name in batch]
            operations += [CommitOperationDelete(name) for name in removed if number == len(batches)]
            message = f"Upload {len(batch)} file(s), part {number} of {len(batches)}" if files else "Remove old files"
            log.info(f"{self}, branch {branch}: {message}")
            self.api.create_commit(self.name, operations, commit_message=message, repo_type=self.kind, revision=branch)
        if files and (missing := sorted(files.keys() - self.list_files(branch).keys())):
            raise UserError(f"The Hub did not take {missing[0]} into {self}. Look for it in the branch's .gitignore.")

    def prepare_private_branch(self, branch: str) -> None:
        """Create what is missing of the repository and the branch. A public repository is refused."""
        if not (branches := self.list_branches()):
            self.create()
        if branch not in ("main", *branches) and not branch.startswith("refs/"):  # such as a pull request's
            self.create_branch(branch)

    def upload_privately(self, files: Files, branch: str = "main") -> None:
        """Replace a branch's model or tokenizer, for the trainers."""
        with self.translate_errors():
            self.prepare_private_branch(branch)
            changes = self.diff(files, branch, exists=True)
            self.commit(branch, changes.to_send, changes.leftovers)


def hub_repo(text: str) -> HubRepo:
    if not (match := _NAME.fullmatch(text.strip().rstrip("/"))):
        raise argparse.ArgumentTypeError(f"'{text}' is not OWNER/NAME, hf://datasets/OWNER/NAME or hf://spaces/…")
    return HubRepo(match[2], match[1] or "model")


def _get_group(name: str) -> tuple[str, str | None]:
    return name.rpartition("/")[0], classify_file(name)


def _is_same(content: Content, entry: Any) -> bool:
    """Compare hashes. The Hub knows a large file by its SHA-256, and a small one by git's hash."""
    if entry is None or entry.size != get_size(content):
        return False
    wanted = entry.lfs.sha256 if entry.lfs else entry.blob_id
    state = hashlib.new("sha256" if len(wanted) == 64 else "sha1", b"" if entry.lfs else b"blob %d\0" % entry.size)
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
        return bool(hashlib.file_digest(file, lambda: state).hexdigest() == wanted)
