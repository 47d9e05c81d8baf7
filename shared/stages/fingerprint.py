"""`StageJob` and its fingerprint: the hash of a stage's script, settings and inputs, which identifies its output.

No input or output path, time or number of tasks enters it. An input stage enters by its fingerprint and a large file by
samples, so hashes of all their bytes (`StageJob.contents`) are compared beside it.

A raw file enters by its name below the input folder, its size, its hash, and a guessed encoding other than Windows-1252
or UTF-16. A model enters by the SHA-256 of its weights, configs and tokenizer.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from llm_foundry.shared.stages.dry_run import Action, DryRunResult
from llm_foundry.shared.stages.manifest import Manifest, hash_sources
from llm_foundry.shared.stages.versions import FORMAT_VERSION
from llm_foundry.shared.utils.config import diff_settings
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.hashes import read_cache, write_cache
from llm_foundry.shared.utils.requirements import library_versions


@dataclass(frozen=True)
class StageJob:
    """What a stage is asked to do: its script, settings and inputs."""

    script: str
    settings: dict[str, Any]
    inputs: list[dict[str, Any]]
    """Each input's identity: a stage's fingerprint, or a raw file's name, size and hash."""
    reads: Sequence[Path] = ()
    """The inputs' local paths, which the output must not touch."""
    unit_keys: frozenset[str] = field(default_factory=frozenset)
    """Keys of the units of work that depend on their own input alone."""
    extends: str | None = None
    """The fingerprint of the finished output that this job adds to."""
    contents: Mapping[str, str] = field(default_factory=dict)
    """Maps each input's key to a hash of its full content. With other content, it is another job."""
    readers: Mapping[str, Collection[str]] = field(default_factory=dict)
    """Maps a key of `contents` to the keys of the units that read that input, where not all of them do."""
    passed_over: Sequence[str] = ()
    """The files below the inputs that are not read."""

    def identity(self) -> dict[str, Any]:
        return {"script": self.script, "settings": self.settings, "inputs": self.inputs}

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.identity())

    def changed_inputs(self, stored: Mapping[str, Any]) -> list[str]:
        """Return the entries of `contents` that had other bytes when a job or a manifest was stored."""
        if (before := stored.get("contents")) is None:
            before = self._first_seen(stored)
        return [name for name, content in self.contents.items() if before.get(name, content) != content]

    def _first_seen(self, stored: Mapping[str, Any]) -> dict[str, str]:
        """Return content hashes for an output of the first release, which stored none: they are cached on first use."""
        before = read_cache("contents", stored) or (hash_sources(stored["sources"]) if "sources" in stored else {})
        if self.contents.keys() - before.keys() and stored.get("fingerprint") == self.fingerprint:
            write_cache("contents", stored, {**self.contents, **before})
        return before

    def matches(self, manifest: Manifest) -> bool:
        """Tell whether a finished output is this job's."""
        return manifest["fingerprint"] == self.fingerprint and not self.changed_inputs(manifest)

    def includes(self, key: str, changed: Sequence[str]) -> bool:
        """Tell whether a finished unit of work is part of this job, given the inputs that have changed since."""
        if key == self.fingerprint:
            return not changed
        return key in self.unit_keys and not any(key in self.readers.get(name, [key]) for name in changed)

    def record(self) -> dict[str, Any]:
        return self.identity() | {"contents": dict(self.contents)}

    def dry_run_result(self, output: Path | str, action: Action) -> DryRunResult:
        details = {"inputs": self.inputs, "fingerprint": self.fingerprint}
        return DryRunResult(action, self.script, self.settings, str(output), details)

    def manifest(self, command: str, seconds: float, entries: dict[str, Any]) -> Manifest:
        head = {"format_version": FORMAT_VERSION, "command": command, "fingerprint": self.fingerprint}
        if self.passed_over:
            entries = entries | {"passed_over": {"files": len(self.passed_over), "first": self.passed_over[:100]}}
        rest = {"seconds": round(seconds, 2), **entries, **self.record(), "versions": library_versions()}
        return cast(Manifest, head | rest)


def conflict_error(job: StageJob, stored: Manifest, root: Path | str, what: str) -> UserError:
    """Return the error for an output of another job, which names what differs."""
    if stored["script"] != job.script:
        changes = [f"it was made by {stored['script']}"]
    else:
        changes = diff_settings(stored["settings"], job.settings)
        if stored["inputs"] != job.inputs:
            old, new = ({json.dumps(item): item for item in side} for side in (stored["inputs"], job.inputs))
            names = sorted({(old | new)[key].get("name") or "a stage" for key in old.keys() ^ new.keys()})
            changes.append(f"inputs differ: {', '.join(names[:5]) or 'their order'}")
        elif changed := job.changed_inputs(stored):
            changes.append(f"inputs differ: the content of {', '.join(name.split(':')[0] for name in changed[:5])}")
    advice = "Choose another --output, or replace it with --overwrite."
    return UserError(f"{root} holds {what} of another job ({'; '.join(changes)}). {advice}")


def settings_of(options: Any, without: Collection[str] = ()) -> dict[str, Any]:
    """Return an options dataclass as a fingerprint's settings. `without` names fields that never change a result.

    A field at its default is left out, so that a new option leaves stored outputs finished. That default must do what
    the script did before. The class's `ALWAYS_RECORDED` names the exceptions, whose defaults are free to change.
    """
    always = getattr(options, "ALWAYS_RECORDED", ())
    values = {each: getattr(options, each.name) for each in fields(options) if each.name not in without}
    return {key.name: _plain(value) for key, value in values.items() if key.name in always or value != _default(key)}


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return settings_of(value)
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return {key: _plain(each) for key, each in value.items()} if isinstance(value, dict) else value
