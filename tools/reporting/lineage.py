"""Which stage was made from which.

Manifests name their inputs by content, and that is what links them, so a stage that was replaced since is not taken
for an input. A recorded path counts only where content cannot be compared cheaply, and such a link is marked.
"""

import os
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from llm_foundry.evals.results.store import Store
from llm_foundry.evals.scoring.models import find_models
from llm_foundry.shared.files import digest, file_identity
from llm_foundry.shared.hashes import hash_memo
from llm_foundry.shared.manifest import find_manifest
from llm_foundry.shared.model_files import WEIGHTS, sampled_identity, whole_identity
from llm_foundry.tools.reporting.stages import Stage, in_order

MOST_HASHED_BYTES = 1 << 30  # of one model. Merges and scores know a model by a hash of all its weights.
_A_MODEL = "a model"


class Lineage:
    def __init__(self, stages: list[Stage]) -> None:
        finished = [stage for stage in stages if stage.manifest]
        self._hashes_whole = any(stage.script.startswith(("merge/", "tools/re")) for stage in finished) or any(
            (stage.folder / "entries").is_dir() for stage in stages
        )
        self._by_identity: dict[str, Stage] = {}
        self._by_path: dict[str, Stage] = {}
        for stage in finished:
            with stage.reading("what identifies it"):
                for identity in self._identities(stage):
                    self._by_identity.setdefault(identity, stage)
        for stage in finished:
            with stage.reading("its inputs"):
                self._link(stage)
        # Short chains first, so that the list reads from the raw text onwards.
        self.stages = in_order(sorted(finished, key=lambda stage: len(stage.chain())))
        self.stages += [stage for stage in stages if not stage.manifest]

    def model_of(self, weights: str, path: str) -> Stage | None:
        """Return the stage whose finished model has these scored weights."""
        stage = self._by_identity.get(weights) or self._by_path.get(os.path.normpath(path))
        return stage if stage and (weights in self._by_identity or _is_output(stage, path)) else None

    def _identities(self, stage: Stage) -> Iterator[str]:
        yield from (stage.manifest["fingerprint"], *stage.manifest.get("extends", ()))
        if stage.kind == "split":
            halves = (find_manifest(stage.folder / half) for half in ("train", "validation"))
            yield from (half["fingerprint"] for half in halves if half)
        elif stage.kind == "tokenizer":
            yield vocabulary_hash(stage.folder)
        elif stage.kind == "thresholds":
            self._know_by_path(stage, "--output")
        elif stage.kind in ("model", "classifier"):
            yield from self._model_identities(stage)

    def _model_identities(self, stage: Stage) -> Iterator[str]:
        if run := stage.manifest.get("run"):
            yield run
            self._know_by_path(stage, "--checkpoint")
        for output in stage.values("--output"):
            self._by_path[os.path.normpath(f"{output}/milestones")] = stage
        files = [path for pattern in WEIGHTS for path in stage.folder.glob(pattern)]
        if not files:  # they were deleted to make room
            self._know_by_path(stage, "--output")
            return
        yield from (digest(sorted(map(file_identity, files))), str(sampled_identity(stage.folder)))
        if sum(path.stat().st_size for path in files if not hash_memo(path).is_file()) > MOST_HASHED_BYTES:
            self._know_by_path(stage, "--output")
        elif self._hashes_whole:
            yield from (whole_identity(stage.folder), find_models(str(stage.folder.absolute()))[0].weights)

    def _know_by_path(self, stage: Stage, flag: str) -> None:
        self._by_path |= {os.path.normpath(path): stage for path in stage.values(flag)}

    def _link(self, stage: Stage) -> None:
        unmatched = []
        for identity, otherwise in _needs(stage):
            if (parent := self._by_identity.get(identity)) is None:
                unmatched.append(otherwise)
            elif parent is not stage and parent not in stage.parents:
                stage.parents.append(parent)
        words = [value for flag, *values in stage.flags if flag not in ("--output", "--checkpoint") for value in values]
        for word in words:
            path = Path(os.path.normpath(word if word in self._by_path else word.rpartition("=")[2]))
            parent = next(filter(None, (self._by_path.get(str(each)) for each in (path, *path.parents))), None)
            if parent is None or parent is stage or parent in stage.parents:
                continue
            # Training samples its base, which is always cheap to compare. So other weights are another model.
            if _is_output(parent, str(path)) and _trains(stage) and any(parent.folder.glob(WEIGHTS[0])):
                continue
            stage.parents.append(parent)
            stage.guessed.append(parent)
            if parent.kind != "thresholds" and _A_MODEL in unmatched:
                unmatched.remove(_A_MODEL)
        stage.outside = list(dict.fromkeys(filter(None, unmatched)))


def _is_output(stage: Stage, path: str) -> bool:
    return os.path.normpath(path) in map(os.path.normpath, stage.values("--output"))


def _trains(stage: Stage) -> bool:
    return stage.kind == "model" and stage.script.startswith(("alignment/", "distributed/"))


def load_backend(folder: Path) -> Any:
    try:
        return Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # tokenizers raises the bare class
        raise ValueError(f"tokenizer.json: {error}") from None


def vocabulary_hash(folder: Path) -> str:
    return digest(load_backend(folder).get_vocab())


def _needs(stage: Stage) -> Iterator[tuple[str, str]]:
    """Yield the identity of each thing that a stage read, and what to call it if no stage here has it."""
    settings = stage.settings
    if stage.kind == "scores":
        for entry in Store(stage.folder).entries():
            yield entry.run or entry.weights, ""
        return
    if stage.kind in ("report", "summary"):
        return
    if isinstance(model := settings.get("model"), dict):
        if isinstance(model.get("weights"), str):
            yield model["weights"], _A_MODEL
            yield settings.get("reference", model["weights"]), _A_MODEL
        elif files := [model[name] for name in model if any(fnmatch(name, pattern) for pattern in WEIGHTS)]:
            yield digest(sorted(files)), _A_MODEL
    elif isinstance(model, str):
        yield model, f"the model {model}"
    if initial := settings.get("initial_weights"):
        yield digest(sorted(initial)), _A_MODEL
    if origin := settings.get("branched_from"):
        yield origin[0], _A_MODEL
    held_out = data.get("validation") if isinstance(data := settings.get("data"), dict) else settings.get("validation")
    for item in [*stage.manifest.get("inputs", ()), *(held_out if isinstance(held_out, list) else ())]:
        if "fingerprint" in item:
            yield item["fingerprint"], _A_MODEL if stage.script == "distributed/export.py" else "a stage's output"
        elif "size" in item or "hash" not in item:
            yield "", str(item.get("name", ""))
        elif item["name"] == "the tokenizer":
            yield vocabulary_hash(stage.folder), "a tokenizer"
        elif stage.kind == "model":
            yield item["hash"], _A_MODEL
    if stage.kind in ("tokens", "counts"):
        yield stage.manifest["tokenizer"]["hash"], "a tokenizer"
