"""Resolving --model: folders, checkpoints and Hub revisions, found without loading any weights.

A folder's step and tokens come from its manifest, a checkpoint's from trainer.json, and a milestone's from its run's
metrics. Branches that match 'step-*' form the run OWNER/NAME@steps, and 'stage1-step*' OWNER/NAME@stage1-steps. A model
is identified by every byte of its weights, config and tokenizer, or by its Hub commit, and a folder of milestones by
its earliest one's weights. A large file's hash is cached in $LLM_FOUNDRY_CACHE until the file changes.
"""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from llm_foundry.shared.models.checkpoints import RECORD, list_checkpoints, list_step_folders, read_record
from llm_foundry.shared.models.files import WEIGHT_PATTERNS, resolve_model_folder
from llm_foundry.shared.models.migration import hash_model
from llm_foundry.shared.models.names import check_pretrained, parse_hub_name
from llm_foundry.shared.stages.manifest import MANIFEST, find_manifest
from llm_foundry.shared.stages.metrics import METRICS, read_metrics
from llm_foundry.shared.utils.errors import UserError, first_line
from llm_foundry.shared.utils.files import digest, is_offline, read_json
from llm_foundry.shared.utils.hub_limits import wait_out_rate_limits

_DESCRIPTIONS = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py")
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


@dataclass(frozen=True)
class EvalModel:
    """A model to score: a folder, a checkpoint, or a commit on the Hub."""

    name: str
    """A run's checkpoints share one."""
    source: str
    """A folder, or a repository on the Hub."""
    weights: str
    """Changes with the weights, the config or the tokenizer, and with nothing else."""
    step: int | None = None
    tokens: int | None = None
    run: str | None = None
    """What the checkpoints of one run have in common."""
    is_newest: bool = False
    """Of its run's folder."""
    commit: str | None = None
    problem: str | None = None
    """Why it cannot be scored."""

    def __str__(self) -> str:
        return self.name if self.run is None else f"{self.name} at step {self.step:,}"


def split_label(word: str) -> tuple[str | None, str]:
    label, equals, rest = word.partition("=")
    is_label = equals and label and "/" not in label and not os.path.exists(word)
    return (label, rest) if is_label else (None, word)


def is_on_hub(word: str) -> bool:
    return parse_hub_name(split_label(word)[1]) is not None


def find_models(word: str, known: Sequence[str] = ()) -> list[EvalModel]:
    """Return the models that a word names. `known` has the hashes of those that the output has scores of."""
    label, place = split_label(word)
    path = Path(place).expanduser()
    if hub := parse_hub_name(place):
        check_pretrained(hub[0], "--model")
        models = _find_on_hub(hub[0], hub[1] or "")
    elif (path / RECORD).is_file():
        models = [_read_checkpoint(path, os.path.normpath(path / ".."), known)]
    elif steps := list_checkpoints(path):
        models = [_read_checkpoint(folder, os.path.normpath(path), known) for folder in steps]
        models[-1] = replace(models[-1], is_newest=True)
    else:
        models = _read_milestones(path, known) or [_read_model(path, known)]
    if label and len({model.name for model in models}) > 1:
        raise UserError(f"--model {word}: one label cannot name several revisions that are no steps of a run.")
    return [replace(model, name=label or model.name) for model in models]


def _glob(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    found = (path for pattern in patterns for path in folder.glob(pattern))
    return [path for path in found if path.name not in (MANIFEST, RECORD)]


def _read_checkpoint(folder: Path, name: str, known: Sequence[str]) -> EvalModel:
    stored = read_json(folder / RECORD)
    progress = stored.get("progress", {})
    model = EvalModel(name, str(folder), "", progress.get("step"), progress.get("tokens"), stored.get("run"))
    try:
        read_record(folder)
    except UserError as error:  # the run's other checkpoints are still of use
        return replace(model, problem=str(error))
    return replace(model, weights=hash_model(folder, known, with_code=True))


def _read_milestones(folder: Path, known: Sequence[str]) -> list[EvalModel]:
    """Take a folder of whole models that are named by their steps, as post-training keeps them."""
    steps = list_step_folders(folder)
    if (folder / "config.json").exists() or not steps:
        return []
    tokens, name = _read_logged_tokens(folder.absolute().parent / METRICS), os.path.normpath(folder)
    models = {step: _read_model(path, known) for step, path in steps.items()}
    run = models[min(steps)].weights  # a run removes none, so its first tells it from another run
    return [
        replace(model, name=name, step=step, tokens=tokens.get(step), run=run, is_newest=step == max(steps))
        for step, model in models.items()
    ]


def _read_model(folder: Path, known: Sequence[str]) -> EvalModel:
    check_pretrained(str(folder), "--model")
    if not _glob(folder, WEIGHT_PATTERNS) or not (folder / "config.json").is_file():
        runs = sorted({path.parents[1] for path in folder.glob(f"*/step-*/{RECORD}")})
        hint = f" Did you mean {runs[0]}?" if runs else ""
        raise UserError(f"--model {folder} holds neither a config.json with weights nor pretraining checkpoints.{hint}")
    manifest = find_manifest(folder) or {}
    counts = manifest.get("counts", {}) if manifest.get("script", "").startswith("distributed/") else {}
    identity = hash_model(folder, known, with_code=True)
    step = counts.get("steps", manifest.get("step"))
    return EvalModel(os.path.normpath(folder), str(folder), identity, step, counts.get("tokens"))


def _find_on_hub(repository: str, revision: str) -> list[EvalModel]:
    try:
        revisions = _match_revisions(repository, revision) if re.search(r"[*?\[]", revision) else [revision]
        models = [_read_revision(repository, name) for name in revisions]
    except Exception as error:  # the Hub's client has many kinds, and so has the network
        hint = "Run this command with --download-only first" if is_offline() else first_line(error)
        name = f"{repository}@{revision}".rstrip("@")
        raise UserError(f"--model {name} is no folder, and was not found on the Hub. {hint}.") from None
    if not models:
        raise UserError(f"--model {repository} has no branch or tag that matches '{revision}'.")
    return sorted(models, key=lambda model: (model.step or 0, model.name))


def get_hub_commit(repository: str, file: str) -> str:
    """Return the commit at which a repository's file is now, or offline the one that was downloaded."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file)).parent.name
    except Exception as error:  # the Hub's client has many kinds, and so has the network
        raise UserError(f"{repository} is no folder, and has no {file} on the Hub: {first_line(error)}.") from None


def _match_revisions(repository: str, pattern: str) -> list[str]:
    from huggingface_hub import constants, list_repo_refs

    if is_offline():
        known = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "refs")
        names = [path.relative_to(known).as_posix() for path in known.rglob("*") if path.is_file()]
    else:
        wait_out_rate_limits()
        references = list_repo_refs(repository)
        names = [each.name for each in (*references.branches, *references.tags)]
    return [name for name in names if fnmatchcase(name, pattern)]


def _read_revision(repository: str, revision: str) -> EvalModel:
    from huggingface_hub import hf_hub_download

    commit = Path(hf_hub_download(repository, "config.json", revision=revision or None)).parent.name
    model = EvalModel(f"{repository}@{revision}".rstrip("@"), repository, digest([repository, commit]), commit=commit)
    if not (step := re.search(r"step[-_]?(\d+)", revision, re.IGNORECASE)):
        return model
    # Stages of one repository may each count their steps from the start. Its bare name is that of its main branch.
    name = f"{repository}@{revision[: step.start()]}steps"
    tokens = _find_hub_tokens(repository, revision, commit, int(step[1]))
    return replace(model, name=name, step=int(step[1]), tokens=tokens, run=name)


def _find_hub_tokens(repository: str, revision: str, commit: str, step: int) -> int | None:
    """Take the training tokens from a name such as step100-tokens4B, or from an uploaded checkpoint's metrics."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    if named := re.search(r"tokens[-_]?(\d+(?:\.\d+)?)([kmbt]?)", revision.lower()):
        return round(float(named[1]) * _MULTIPLES[named[2]])
    try:
        return _read_logged_tokens(Path(hf_hub_download(repository, METRICS, revision=commit))).get(step)
    except EntryNotFoundError:
        return None


def _read_logged_tokens(metrics: Path) -> dict[int, int]:
    found = {}
    with suppress(FileNotFoundError, TypeError, ValueError):  # its last line may be half written
        for line in read_metrics(metrics):
            if "step" in line and "tokens" in line:
                found[line["step"]] = int(line["tokens"])
    return found


def download(model: EvalModel) -> Path:
    folder = resolve_model_folder(f"{model.source}@{model.commit}" if model.commit else model.source, with_code=True)
    if not _glob(folder, WEIGHT_PATTERNS):
        raise UserError(f"{model} has no weights" + (" here. Use --download-only first." if is_offline() else "."))
    return folder


@contextmanager
def open_as_folder(model: EvalModel, scratch: Path) -> Iterator[Path]:
    """Yield a folder that from_pretrained loads. A checkpoint is exported for as long as that takes."""
    folder = download(model) if model.commit else Path(model.source)
    if not folder.is_dir():
        raise UserError(f"{folder} is gone. A run keeps only save_total_limit checkpoints, and its milestones.")
    if not model.commit and hash_model(folder, [model.weights], with_code=True) != model.weights:
        raise UserError(f"{folder} changed after this command started. Run it again.")
    if _glob(folder, WEIGHT_PATTERNS):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="export-", dir=scratch) as exported:
        _export(folder, Path(exported))
        yield Path(exported)


def is_from_our_trainers(model: EvalModel, folder: Path) -> bool:
    """Tell whether a model is a checkpoint, a milestone or an output of pretraining or of post-training."""
    is_checkpoint = not model.commit and (model.run is not None or (Path(model.source) / RECORD).is_file())
    return is_checkpoint or (find_manifest(folder) or {}).get("script", "").startswith(("distributed/", "alignment/"))


def _export(checkpoint: Path, target: Path) -> None:
    from transformers import AutoConfig

    from llm_foundry.shared.models.export import export_model

    for path in _glob(checkpoint, _DESCRIPTIONS):
        (target / path.name).write_bytes(path.read_bytes())
    export_model(checkpoint, read_record(checkpoint), AutoConfig.from_pretrained(checkpoint), target)
