"""Uploading folders, files and checkpoints to branches of a repository.

Files are compared with the branch by their hashes, and the missing ones are sent 100 to a commit. Weights and their
config go together in the last commit, so a branch never mixes two models. A new branch starts without the weights and
data of `main`.

Old files that could be loaded with the new ones, or in their place, stop the upload: weights or data in the same
folder, or a chat template, generation config or token list that the new model lacks.
"""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from llm_foundry.shared.models.checkpoints import RECORD, parse_step, read_metrics_for_upload
from llm_foundry.shared.models.files import list_exported_files
from llm_foundry.shared.stages.manifest import STATE_DIR
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import get_cache_dir
from llm_foundry.shared.utils.formatting import format_list
from llm_foundry.shared.utils.hub import BranchDiff, Files, HubRepo, classify_file, get_size
from llm_foundry.shared.utils.logs import log
from llm_foundry.tools.hub.selection import UploadSelection, filter_names, refuse_secrets


@dataclass(frozen=True)
class UploadOptions:
    """Settings of tools/upload.py."""

    input: list[Path]
    repo: HubRepo
    branch: str | None = None
    all_branches: bool = False
    checkpoints: bool = False
    step: list[int] | None = None
    path_in_repo: str = ""
    include: list[str] | None = None
    exclude: list[str] | None = None
    public: bool = False
    overwrite: bool = False
    append: bool = False
    dry_run: bool = False


def upload(options: UploadOptions) -> None:
    _check_flags(options)
    repo = options.repo
    steps = _find_steps(options.input[0], options.step) if options.checkpoints else {}
    files = {} if options.checkpoints else _select_files(options)
    with repo.translate_errors():
        branches = repo.list_branches(options.public)
    if not branches:
        if options.all_branches or repo.kind == "space":
            raise UserError(f"The Hub has no {repo}, or HF_TOKEN does not give access to it.")
        print(f"{repo} is new, and will be {'PUBLIC' if options.public else 'private'}.")
    sender = _Uploader(options, branches)
    for step, folder in steps.items():
        if options.dry_run and not _has_weights(folder):
            print(f"step-{step}: export {folder}, and upload what the branch lacks")
            continue
        with _open_as_model(folder) as model:
            own = list_exported_files(model) | read_metrics_for_upload(folder)
            names = filter_names(list(own), options.include, options.exclude)
            named = _add_repo_paths({name: own[name] for name in names}, options)
            sender.send(sender.compare(named, f"step-{step}"))
    if files:
        targets = branches if options.all_branches else [options.branch or "main"]
        for changes in [sender.compare(files, branch) for branch in targets]:  # a refusal comes before any commit
            sender.send(changes)
    if not options.dry_run:
        log.info(f"Finished the upload to {repo}")


def _check_flags(options: UploadOptions) -> None:
    if sum(map(bool, (options.branch, options.all_branches, options.checkpoints))) > 1:
        raise UserError("--branch, --all-branches and --checkpoints each choose the branches. Give one of them.")
    if options.overwrite and options.append:
        raise UserError("--overwrite and --append contradict each other. Give one of them.")
    if options.step and not options.checkpoints:
        raise UserError("--step needs --checkpoints.")
    if options.checkpoints and len(options.input) > 1:
        raise UserError("--checkpoints takes one run's folder as --input.")
    if ".." in PurePosixPath(options.path_in_repo).parts:
        raise UserError("--path-in-repo must lie inside the repository.")


def _select_files(options: UploadOptions) -> Files:
    selection = UploadSelection(options.include, options.exclude, options.public)
    for path in options.input:
        selection.add(path)
    if names := selection.left_out:
        log.info(f"Left out: {format_list(names, 20)}")
    if options.repo.kind == "model" and set(map(classify_file, selection.files)) - {None} == {"data"}:
        log.warning(f"{options.repo} names a model. A data set is hf://datasets/{options.repo.name}.")
    return _add_repo_paths(selection.files, options)


def _add_repo_paths(files: Files, options: UploadOptions) -> Files:
    if not files:
        raise UserError("No file is left to upload. Check --input, --include and --exclude.")
    refuse_secrets(files)
    return {str(PurePosixPath(options.path_in_repo.strip("/"), name)): content for name, content in files.items()}


@dataclass
class _Uploader:
    options: UploadOptions
    branches: list[str]

    def compare(self, files: Files, branch: str) -> BranchDiff:
        options = self.options
        with options.repo.translate_errors():
            changes = options.repo.diff(files, branch, branch in self.branches)
        if (old := changes.leftovers) and not (options.overwrite or options.append):
            raise UserError(
                f"The branch {branch} of {options.repo} holds {len(old):,} file(s) that would be loaded with the new "
                f"ones, such as {old[0]}. Remove them with --overwrite, or keep them with --append."
            )
        size = sum(map(get_size, changes.to_send.values()))
        print(f"{branch}: {len(changes.to_send):,} of {len(files):,} file(s) to send, {size:,} bytes", flush=True)
        return changes

    def send(self, changes: BranchDiff) -> None:
        options, repo, branch = self.options, self.options.repo, changes.branch
        removed = changes.leftovers if options.overwrite else []
        if options.dry_run:
            for verb, names in (("send", changes.to_send), ("remove", removed)):
                print("".join(f"  {verb} {branch}:{name}\n" for name in names), end="")
            return
        with repo.translate_errors():
            if not self.branches:
                repo.create(options.public)
                self.branches.append("main")
            if branch not in self.branches:
                repo.create_branch(branch)
            repo.commit(branch, changes.to_send, removed)


def _find_steps(root: Path, wanted: Sequence[int] | None) -> dict[int, Path]:
    """Take the pretrainer's checkpoints or one of them, or a post-trained model with milestones."""
    if STATE_DIR in root.resolve().parts:
        raise UserError(f"{root} lies in a stage's {STATE_DIR}, which is never uploaded.")
    found = {}
    for folder in (root.resolve(), *root.glob("step-*"), *root.glob("milestones/step-*")):
        if (step := parse_step(folder.name)) is not None:
            # Each trainer's last file: the pretrainer's record, or a post-trained model's tokenizer.
            if (folder / RECORD).is_file() or (_has_weights(folder) and (folder / "tokenizer_config.json").is_file()):
                found[step] = folder
            else:
                log.warning(f"{folder} is no complete checkpoint or model, and is left out.")
    if not found:
        raise UserError(f"{root} holds no complete checkpoint or milestone.")
    if missing := sorted(set(wanted or ()) - found.keys()):
        raise UserError(f"{root} has no step {missing[0]}. It has: {', '.join(map(str, sorted(found)))}.")
    return {step: found[step] for step in sorted(set(wanted or found))}


def _has_weights(folder: Path) -> bool:
    for index in folder.glob("*.safetensors.index.json"):
        return all((folder / name).is_file() for name in json.loads(index.read_bytes())["weight_map"].values())
    return any(folder.glob("*model.safetensors"))


@contextmanager
def _open_as_model(folder: Path) -> Iterator[Path]:
    """Yield a folder that transformers loads. A checkpoint that is no milestone is exported into the cache."""
    if not (folder / RECORD).exists():
        yield folder
        return
    from llm_foundry.distributed.checkpointing.loader import Checkpoint

    checkpoint = Checkpoint.open(folder)
    if _has_weights(folder):
        yield folder
        return
    from llm_foundry.distributed.checkpointing.export import export_weights

    get_cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="export-", dir=get_cache_dir()) as exported:
        if (tokenizer := export_weights(checkpoint, Path(exported))) is not None:
            tokenizer.save_pretrained(exported)
        yield Path(exported)
