"""The data set of post-training: encodes or rejects each record, and writes Arrow files that all ranks map.

A hash of the seed and a record's first question decides what --holdout sets aside, in holdout.jsonl.gz. So a prompt is
held out of all inputs or of none, before any is repeated. A record of --validation whose first question is also trained
on counts as `left_out`. If that is true of all, the run is refused.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import pyarrow
from datasets import Dataset

from llm_foundry.alignment.preprocessing.examples import EncodedExample, ExampleEncoder
from llm_foundry.alignment.preprocessing.sources import InputSources, get_validation_options
from llm_foundry.alignment.run_config import PostTrainingConfig
from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.inputs.conversations import normalize_keys
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.stages.manifest import add_counts, describe_counts
from llm_foundry.shared.stages.output_dir import WORK, OutputDir
from llm_foundry.shared.tokens.dataset import IGNORE_INDEX, refuse_repeats
from llm_foundry.shared.utils.errors import BadChat, UserError
from llm_foundry.shared.utils.files import digest, open_gzip, read_json
from llm_foundry.shared.utils.formatting import shorten_paths
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.seeds import derive_seed

HOLDOUT = "holdout.jsonl.gz"
_EXAMPLES, _HELD_OUT = f"{WORK}/examples/train.arrow", f"{WORK}/examples/held-out.arrow"
_UNSEEN = f"{WORK}/examples/unseen.json"  # which held-out examples count, where some share a prompt with training
_INPUTS = f"{WORK}/examples/inputs.json"  # in a mixture, how many of the examples each input gave
_BATCH_TOKENS = 1 << 21


@dataclass(frozen=True)
class InputExamples:
    """The training examples of one input of a mixture."""

    name: str
    rows: Any
    trained_tokens: int


class DatasetBuilder:
    """Writes and opens a run's training and validation examples."""

    def __init__(self, encoder: ExampleEncoder, config: PostTrainingConfig, out: OutputOptions, seed: int) -> None:
        self.encoder, self.config, self.out, self.seed = encoder, config, out, seed
        self.training = InputSources(config.reading, out)
        self.validation = InputSources(get_validation_options(config), out)
        for store in self.training.stores + self.validation.stores:
            if problem := encoder.check_store(store):
                raise UserError(f"{store.folder} {problem}.")
        refuse_repeats(self.validation.stores, "be validation data")
        refuse_repeats(
            self.training.stores if config.holdout else [], "have a --holdout, whose copies would be trained on"
        )
        self.inputs = self.training.identities
        self.contents = self.training.contents | self.validation.contents
        self.passed_over = self.training.passed_over + self.validation.passed_over
        self.reads = self.training.paths + self.validation.paths
        self.settings = encoder.settings() | config.reading.settings() | {"keep_rejected": out.keep_rejected}
        holdout = config.holdout and [config.holdout, seed]
        self.settings |= {"validation": self.validation.identities, "holdout": holdout}
        # A mixture's inputs are checked, counted and validated on one by one.
        self._parts, self._validation_parts = [self.training], [self.validation] if config.validation else []
        if config.mixture:
            self._parts = [self.training.select(each.specs) for each in config.mixture]
            self._validation_parts = [self.validation.select([spec]) for spec in self.validation.specs]
            self.settings["mixture"] = [part.identities for part in self._parts]
        self.key = digest([encoder.stored_name, self.settings, self.inputs])

    def prepare(self) -> dict[str, Any]:
        """Write the examples, unless an earlier start has. Returns the manifest's entries."""
        folder = OutputDir(self.out.output)
        if (entries := folder.get_result("examples", self.key)) is None:
            entries = self._write(folder)
            folder.mark_done("examples", self.key, entries)
        counts = entries["counts"]
        report = log.warning if counts["rejected"] or counts.get("truncated") else log.info
        report(f"Input: {describe_counts(counts)}")
        if shared := counts.get("prompts_in_validation"):
            left_out = entries["validation"].get("left_out")  # the first release left none out
            result = f"Its figures leave those {left_out:,} out" if left_out else "Its figures are of training data"
            log.warning(f"{shared:,} examples share their prompt with --validation. {result}.")
        return entries

    def open(self) -> tuple[Any, Any]:
        """Return the examples to train on, and those held out if there are any.

        Those of a mixture are a list of `InputExamples`, and a data set for each name.
        """
        train = Dataset.from_file(str(self.out.output / _EXAMPLES))
        held_out = Dataset.from_file(str(self.out.output / _HELD_OUT)) if self.config.validates else None
        unseen = read_json(path) if (path := self.out.output / _UNSEEN).exists() else None
        if not self.config.mixture:
            return train, held_out.select(unseen, keep_in_memory=True) if held_out and unseen else held_out
        spans = read_json(self.out.output / _INPUTS)
        parts = zip(_name_parts(self._parts), spans["train"], spans["trained_tokens"], strict=True)
        inputs = [InputExamples(name, train.select(range(*span)), tokens) for name, span, tokens in parts]
        if held_out is None:
            return inputs, None
        sets = {}
        for name, span in zip(_name_parts(self._validation_parts or self._parts), spans["held_out"], strict=True):
            if numbers := [each for each in unseen if each in range(*span)] if unseen else range(*span):
                sets[name] = held_out.select(numbers, keep_in_memory=True)
            else:
                log.warning(f"No example of {name} is held out, so it gets no validation loss.")
        return inputs, sets

    def _write(self, folder: OutputDir) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        validation_prompts: dict[int, list[int]] = defaultdict(list)
        seen: set[int] = set()
        totals: Counter[str] = Counter(examples=0, tokens=0)
        spans: dict[str, list[Any]] = {"train": [], "held_out": [], "trained_tokens": []}
        held = 0
        with ExitStack() as stack:
            train, hold = (stack.enter_context(self._open_table(folder, name)) for name in (_EXAMPLES, _HELD_OUT))
            for place, sources in enumerate(self._validation_parts):
                first_held = held
                for _, examples in self._encode_all(sources, folder, "validation", place, entries):
                    for example in examples:
                        hold(example)
                        validation_prompts[self._hash_prompt(example)].append(held)
                        held += 1
                spans["held_out"].append((first_held, held))
            if self.config.holdout:
                holdout = stack.enter_context(open_gzip(stack.enter_context(folder.create(HOLDOUT))))
            for place, sources in enumerate(self._parts):
                first, first_held, trained = totals["examples"], held, 0
                for record, examples in self._encode_all(sources, folder, "input", place, entries):
                    is_held_out = (draw := self._hash_prompt(examples[0])) < self.config.holdout * 2**63
                    for example in examples:
                        (hold if is_held_out else train)(example)
                    if is_held_out:
                        holdout.write(json.dumps(record.fields, ensure_ascii=False).encode() + b"\n")
                        totals["held_out"] += 1
                        held += len(examples)
                        continue
                    totals.update(examples=len(examples), tokens=sum(example.tokens for example in examples))
                    totals.update(truncated=int(examples[0].truncated), split_by_answer=int(len(examples) > 1))
                    if self.config.mixture:
                        trained += sum(int((each.columns["labels"] != IGNORE_INDEX).sum()) for each in examples)
                    if draw in validation_prompts:
                        totals["prompts_in_validation"] += 1
                        seen.add(draw)
                if self.config.mixture and not trained:
                    named = " ".join(sources.specs)
                    raise UserError(f"--holdout {self.config.holdout} leaves nothing of {named}. Change the share.")
                spans["train"].append((first, totals["examples"]))
                spans["trained_tokens"].append(trained)
                spans["held_out"] += [(first_held, held)] if self.config.holdout else []
        if self.config.mixture:
            folder.write_text(_INPUTS, json.dumps(spans))
        (folder.root / _UNSEEN).unlink(missing_ok=True)
        unseen = sorted(number for draw in validation_prompts.keys() - seen for number in validation_prompts[draw])
        if seen and not unseen:
            raise UserError(
                "Every prompt of --validation is also in --input, so its figures would be of training data. "
                "Give other records, or --holdout in its place."
            )
        if seen:
            folder.write_text(_UNSEEN, json.dumps(unseen))
            entries["validation"]["left_out"] = sum(len(validation_prompts[draw]) for draw in seen)
        if self.config.holdout and not (totals["held_out"] and totals["examples"]):
            left = f"{totals['examples']:,} examples to train on and {totals['held_out']:,} to validate on"
            raise UserError(f"--holdout {self.config.holdout} leaves {left}. Change the share.")
        return {"counts": entries.pop("input") | +totals} | entries

    def _hash_prompt(self, example: EncodedExample) -> int:
        """Hash an example's prompt to a number below 2**63, so that no prompt is on both sides of the split."""
        return derive_seed(self.seed, "holdout", example.prompt)

    def _encode_all(
        self, sources: InputSources, folder: OutputDir, label: str, place: int, entries: dict[str, Any]
    ) -> Iterator[tuple[Record, list[EncodedExample]]]:
        counts: list[dict[str, Any]] = []
        first: dict[str, str] = {}
        files = f"{label}-{place + 1}" if self.config.mixture else label
        for whole, output in sources.records(folder, self.out.keep_rejected, files, counts):
            documents = self.encoder.split_documents(normalize_keys(whole.fields or {}))
            output.read += len(documents) - 1
            for fields in documents:
                record = replace(whole, fields=fields)
                try:
                    examples = self.encoder.encode(fields)
                except BadChat as problem:
                    reason, what = problem.args
                    first.setdefault(reason, f"Record {record.id} is rejected as {reason}: {what}.")
                    own = fields.get("metadata")
                    output.reject(replace(record, metadata=own if isinstance(own, dict) else {}), reason)
                else:
                    output.written += 1
                    yield record, examples
        entries[label] = add_counts([entries.get(label, {}), *counts])
        self._check_rejections(add_counts(counts), first, f"--{label} {' '.join(sources.specs)}")

    def _check_rejections(self, counts: dict[str, Any], first: dict[str, str], named: str) -> None:
        if not counts["read"]:
            raise UserError(f"{named} holds no records.")
        lost = counts["read"] - counts["written"]
        if not counts["written"] or lost > self.config.max_rejected * counts["read"]:
            commonest = " " + first[max(first, key=counts["rejected"].__getitem__)] if first else ""
            allow = f" To train on the rest, raise --max-rejected from {self.config.max_rejected}."
            what = "too many records cannot be trained on" if counts["written"] else "nothing to train on"
            raise UserError(f"{named}: {what}: {describe_counts(counts)}.{commonest}{allow * bool(counts['written'])}")
        for line in first.values():
            log.warning(line)

    @contextmanager
    def _open_table(self, folder: OutputDir, name: str) -> Iterator[Callable[[EncodedExample], None]]:
        rows: list[dict[str, Any]] = []
        tokens, schema = 0, self.encoder.schema

        def add(example: EncodedExample) -> None:
            nonlocal tokens
            rows.append(example.columns)
            if (tokens := tokens + example.tokens) >= _BATCH_TOKENS:
                flush()

        def flush() -> None:
            nonlocal tokens
            if rows:
                writer.write_batch(pyarrow.RecordBatch.from_pylist(rows, schema))
            rows.clear()
            tokens = 0

        with folder.create(name) as file, pyarrow.ipc.new_stream(file, schema) as writer:
            yield add
            flush()


def _name_parts(parts: list[InputSources]) -> list[str]:
    """Name each after its first input, without a URL's query, which may hold a key."""
    names = shorten_paths(
        [spec.partition("?")[0] if "://" in spec else spec for part in parts for spec in part.specs[:1]]
    )
    return [name + f"+{len(part.specs) - 1}" * (len(part.specs) > 1) for name, part in zip(names, parts, strict=True)]
