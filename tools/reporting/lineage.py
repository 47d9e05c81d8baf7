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

from llm_foundry.evals.results.store import ScoreStore
from llm_foundry.shared.models.files import WEIGHT_PATTERNS, hash_model_files
from llm_foundry.shared.models.migration import iter_legacy_identities
from llm_foundry.shared.models.tokenizer import hash_vocabulary
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.hashes import lookup_hash
from llm_foundry.tools.reporting.stages import StageInfo, sort_topologically

MOST_HASHED_BYTES = 2 << 30  # of all the weights whose hashes are not cached
A_MODEL, A_STAGE = "a model", "an output that is elsewhere or was replaced since"


class Lineage:
    """The stages of a run, each linked to those that it was made from."""

    def __init__(self, stages: list[StageInfo]) -> None:
        finished = [stage for stage in stages if stage.manifest]
        self._room = MOST_HASHED_BYTES
        records = [stage for stage in finished if stage.kind == "records"]
        self._records = {os.path.normpath(path): stage for stage in records for path in stage.values("--output")}
        self._by_identity: dict[str, list[StageInfo]] = {}
        self._by_path: dict[str, StageInfo] = {}
        for stage in finished:
            with stage.note_damage("what identifies it"):
                for identity in self._identities(stage):
                    self._by_identity.setdefault(identity, []).append(stage)
        for stage in finished:
            with stage.note_damage("its inputs"):
                self._link(stage)
        # Short chains first, so that the list reads from the raw text onwards.
        self.stages = sort_topologically(sorted(finished, key=lambda stage: len(stage.chain())))
        self.stages += [stage for stage in stages if not stage.manifest]

    def model_of(self, weights: str, path: str) -> tuple[StageInfo | None, bool]:
        """Return the stage whose finished model was scored, and whether only its path says so."""
        if stage := self._find(weights, [path]):
            return stage, False
        stage = self._by_path.get(os.path.normpath(path))
        return (stage, True) if stage and _is_output(stage, path) else (None, False)

    def list_models(self, weights: str) -> list[StageInfo]:
        return self._by_identity.get(weights, [])

    def _find(self, identity: str, words: list[str], reader: StageInfo | None = None) -> StageInfo | None:
        """Of stages with equal content, as after a step that changed nothing, take the one that the words name."""
        stages = sorted(self._by_identity.get(identity, ()), key=lambda stage: stage is reader)
        paths = [path for word in words for path in (word, word.rpartition("=")[2])]
        named = (
            it for it in stages if it is not reader and any(it.name == path or _is_output(it, path) for path in paths)
        )
        return next(named, stages[0] if stages else None)

    def _identities(self, stage: StageInfo) -> Iterator[str]:
        yield from (stage.manifest["fingerprint"], *stage.manifest.get("extends", ()))
        if stage.kind == "split":
            halves = (find_manifest(stage.folder / half) for half in ("train", "validation"))
            yield from (half["fingerprint"] for half in halves if half)
        elif stage.kind == "tokenizer":
            yield hash_vocabulary(read_tokenizer(stage.folder))
        elif stage.kind == "thresholds":
            self._know_by_path(stage, "--output")
        elif stage.kind in ("model", "classifier"):
            yield from self._model_identities(stage)

    def _model_identities(self, stage: StageInfo) -> Iterator[str]:
        if run := stage.manifest.get("run"):
            yield run
            self._know_by_path(stage, "--checkpoint")
        for output in stage.values("--output"):
            self._by_path[os.path.normpath(f"{output}/milestones")] = stage
        if not (files := _weights(stage)):  # they were deleted to make room
            self._know_by_path(stage, "--output")
            return
        if (cost := sum(path.stat().st_size for path in files if not lookup_hash(path))) > self._room:
            self._know_by_path(stage, "--output")
            return
        self._room -= cost
        identity = hash_model_files(stage.folder)
        yield from (digest(identity), digest(hash_model_files(stage.folder, with_code=True)))
        yield from map(_model_key, [identity, *iter_legacy_identities(stage.folder)])

    def _know_by_path(self, stage: StageInfo, flag: str) -> None:
        self._by_path |= {os.path.normpath(path): stage for path in stage.values(flag)}

    def _link(self, stage: StageInfo) -> None:
        unmatched, words = [], [value for _, *values in stage.flags for value in values]
        for identity, otherwise in _list_inputs(stage):
            if (parent := self._find(identity, words, stage)) is None:
                unmatched.append(otherwise)
            elif parent is not stage and parent not in stage.parents:
                stage.parents.append(parent)
                stage.partly += [parent] * (identity == parent.manifest.get("run"))
        for parent, path in self._named_by(stage):
            if parent is not stage and parent not in stage.parents:
                stage.parents.append(parent)
                stage.guessed.append(parent)
                if parent.kind == "model" and not _is_output(parent, path):
                    stage.partly.append(parent)
                if parent.kind in ("model", "classifier") and A_MODEL in unmatched:
                    unmatched.remove(A_MODEL)
        if (teacher := stage.settings.get("teacher")) and teacher != stage.settings["model"]["weights"]:
            stage.teacher, _ = self.model_of(_model_key(teacher), "".join(stage.values("--teacher")))
        stage.outside = list(dict.fromkeys(filter(None, unmatched)))

    def _named_by(self, stage: StageInfo) -> Iterator[tuple[StageInfo, str]]:
        """Yield the stages that its command names and whose content cannot be compared, with their paths."""
        for word in stage.values("--against"):  # benchmarks are recorded by a hash of all their text
            if benchmark := self._records.get(os.path.normpath(word)):
                yield benchmark, word
        words = [value for flag, *values in stage.flags if flag not in ("--output", "--checkpoint") for value in values]
        for word in words:
            path = Path(os.path.normpath(word if word in self._by_path else word.rpartition("=")[2]))
            if parent := next(filter(None, (self._by_path.get(str(each)) for each in (path, *path.parents))), None):
                yield parent, str(path)


def _is_output(stage: StageInfo, path: str) -> bool:
    return os.path.normpath(path) in map(os.path.normpath, stage.values("--output"))


def _weights(stage: StageInfo) -> list[Path]:
    return [path for pattern in WEIGHT_PATTERNS for path in stage.folder.glob(pattern)]


def _model_key(recorded: Any) -> str:
    """Return one string for a model's identity or an earlier name. Of a list of files, the weights alone count."""
    if isinstance(recorded, dict):
        recorded = [found for name, found in recorded.items() if any(fnmatch(name, each) for each in WEIGHT_PATTERNS)]
    return recorded if isinstance(recorded, str) else digest(sorted(recorded))


def read_tokenizer(folder: Path) -> Any:
    try:
        return Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # tokenizers raises the bare class
        raise ValueError(f"tokenizer.json: {error}") from None


def _list_inputs(stage: StageInfo) -> Iterator[tuple[str, str]]:
    """Yield the identity of each thing that a stage read, and what to call it if no stage here has it."""
    settings = stage.settings
    if stage.kind == "scores":
        for entry in ScoreStore(stage.folder).entries():
            yield entry.run or entry.weights, ""
        return
    if stage.kind in ("report", "summary"):
        return
    if isinstance(model := settings.get("model"), dict):
        if "weights" in model:
            bases = map(_model_key, [model["weights"], settings.get("reference", model["weights"])])
            yield from ((key, A_MODEL) for key in dict.fromkeys(bases))
        elif "config.json" in model:
            yield _model_key(model), A_MODEL
    elif isinstance(model, str):
        yield model, f"the model {model}"
    if teacher := settings.get("teacher"):
        yield _model_key(teacher), "a teacher"
    if initial := settings.get("initial_weights"):
        yield _model_key(initial), A_MODEL
    if origin := settings.get("branched_from"):
        yield origin[0], A_MODEL
    held_out = data.get("validation") if isinstance(data := settings.get("data"), dict) else settings.get("validation")
    sources = [source for stretch in stage.manifest.get("stretches", ()) for source in stretch["data"]]
    trained_on = [source["input"] for source in sources if "input" in source]
    for item in [*trained_on, *stage.manifest.get("inputs", ()), *(held_out if isinstance(held_out, list) else ())]:
        if "fingerprint" in item:
            yield item["fingerprint"], A_MODEL if stage.script == "distributed/export.py" else A_STAGE
        elif "size" in item or "hash" not in item:
            yield "", str(item.get("name", ""))
        elif item["name"].startswith("model "):
            yield item["hash"], A_MODEL
        elif stage.script == "merge/transplant.py":  # it saved the tokenizer that it read
            yield hash_vocabulary(read_tokenizer(stage.folder)), "a tokenizer"
    if stage.kind in ("tokens", "counts"):
        yield stage.manifest["tokenizer"]["hash"], "a tokenizer"
