"""The inputs of post-training as records: raw files through the shared readers, and token stores.

A store may be split or packed, and must have the model's tokenizer and template. Its ids and masks are those that the
raw conversations would get. A packed one is packed again, to `max_length`. A table's header is recognised by a column
`prompt`, `instruction`, `messages`, `conversations` or, for pairs, `chosen`, or by the one that --text-key names.
"""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from llm_foundry.alignment.run_config import PostTrainingConfig
from llm_foundry.shared.flags import InputOptions
from llm_foundry.shared.inputs.discovery import discover_inputs, input_contents, list_skipped
from llm_foundry.shared.inputs.records import Record, read_records
from llm_foundry.shared.inputs.slices import parse_slice
from llm_foundry.shared.inputs.units import Unit, plan_units
from llm_foundry.shared.record_stage import UnitOutput
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.stages.options import OutputOptions
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.tokens.dataset import TokenDataset, open_dataset
from llm_foundry.shared.utils.progress import show_progress

_STORES = ("tokens", "documents", "packed", "split")


def open_token_stores(specs: list[str]) -> dict[str, TokenDataset]:
    folders = {spec: Path(parse_slice(spec)[0]).expanduser() for spec in specs if "://" not in spec}
    manifests = {spec: find_manifest(folder) or {} for spec, folder in folders.items()}
    return {spec: open_dataset(spec) for spec, manifest in manifests.items() if manifest.get("kind") in _STORES}


def get_validation_options(config: PostTrainingConfig) -> InputOptions:
    on_hub = any(spec.startswith("hf://") for spec in config.validation or ())
    subset = config.reading.subset if on_hub else None
    return replace(config.reading, input=config.validation or [], subset=subset, split=None)


def download_inputs(config: PostTrainingConfig) -> None:
    for reading in (config.reading, get_validation_options(config)):
        discover_inputs(reading)


class InputSources:
    """The files and token stores that follow `--input` or `--validation`."""

    def __init__(self, reading: InputOptions, out: OutputOptions) -> None:
        self.specs, self._stores = reading.input, open_token_stores(reading.input)
        self._reading = replace(reading, input=[spec for spec in reading.input if spec not in self._stores])
        self._raw = discover_inputs(self._reading, out)

    def select(self, specs: list[str]) -> "InputSources":
        part = copy(self)
        part.specs, part._reading = specs, replace(self._reading, input=[s for s in self._reading.input if s in specs])
        part._raw = [found for spec, found in zip(self._reading.input, self._raw, strict=True) if spec in specs]
        part._stores = {spec: store for spec, store in self._stores.items() if spec in specs}
        return part

    @property
    def stores(self) -> list[TokenDataset]:
        return list(self._stores.values())

    @property
    def identities(self) -> list[dict[str, Any]]:
        raw = [identity for found in self._raw for identity in found.identities]
        return raw + [store.identity() for store in self.stores]

    @property
    def contents(self) -> dict[str, str]:
        stores = {name: content for store in self.stores for name, content in store.contents().items()}
        return input_contents(self._raw) | stores

    @property
    def passed_over(self) -> list[str]:
        return list_skipped(self._raw)

    @property
    def paths(self) -> list[Path]:
        raw = [place for found in self._raw for place in (found.spec, *(each.location for each in found.sources))]
        return [*map(Path, raw), *(store.folder for store in self.stores)]

    @property
    def _units(self) -> list[Unit]:
        return plan_units(self._raw, self._reading)

    def raw_records(self) -> Iterator[Record]:
        """Yield the records of the files, without counting them."""
        return (record for unit in self._units for record in read_records(unit, self._reading, lambda *_: None))

    def records(
        self, folder: OutputDir, keep_rejected: str, label: str, counts: list[dict[str, Any]]
    ) -> Iterator[tuple[Record, UnitOutput]]:
        """Yield each record with the output that counts it, and add each unit's counts to `counts`."""
        parts: list[Unit | TokenDataset] = [*self._units, *self.stores]
        with show_progress(f"Checking the {label}", len(parts)) as report:
            for number, part in enumerate(parts):

                def advance(share: float, number: int = number) -> None:
                    report(number + share)

                with UnitOutput(folder, f"{label}-{number:05d}", keep_rejected) as output:
                    if isinstance(part, Unit):
                        records = output.records(part, self._reading, advance)
                    else:
                        records = _store_records(part, output, advance)
                    yield from ((record, output) for record in records)
                counts.append(output.counts())


def _store_records(store: TokenDataset, output: UnitOutput, advance: Callable[[float], None]) -> Iterator[Record]:
    for index in range(len(store)):
        output.read += 1
        advance(index / len(store))
        fields = {key: array.tolist() for key, array in store.arrays(index).items()}
        yield Record(f"{store.folder.name}/{index}", "", {}, fields)
