"""A labelled file for --probe: its examples, divided into those to train on and those to score.

The text is `text` or `sentence`. A pair is text and text_pair, text1 and text2, text_a and text_b, sentence1 and
sentence2, premise and hypothesis, or question and sentence. `label` is one of up to 256 classes, in any letter case.

Validation (or dev) rows are scored if there are no test rows, and are otherwise left out. Without `split`, a row's side
depends on its first text alone, whatever the files are named. So it stays when rows are added, and copies stay
together. --limit scores a fixed sample of the held-out rows, and all training rows are still used.
"""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from llm_foundry.evals.benchmarks.rows import BenchmarkRow, find_file_language, read_benchmark_rows
from llm_foundry.shared.answers.text import fold, split_words
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.seeds import is_held_out

TEST_SHARE, MAX_LABELS = 0.2, 256
_TEXTS = [("text", "text_pair"), ("text", "text2"), ("text", "text_2"), ("text", "text_b"), ("text_a", "text_b")]
_TEXTS += [("text1", "text2"), ("text_1", "text_2"), ("sentence1", "sentence2"), ("sentence_1", "sentence_2")]
_TEXTS += [("premise", "hypothesis"), ("question", "sentence"), ("text", ""), ("sentence", "")]
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev"), "validation")
_COLUMNS = "A probe needs the columns text and label, and may have text_pair and split."


@dataclass(frozen=True)
class LabelledExample:
    """A text or a pair of texts, with its label."""

    texts: tuple[str, ...]
    label: str

    @property
    def content(self) -> tuple[str, ...]:
        """The texts without letter case, spacing and punctuation, in which copies often differ."""
        return tuple(" ".join(split_words(fold(text))) or text for text in self.texts)


@dataclass(frozen=True)
class LabelledData:
    """The examples of a probe."""

    train: list[LabelledExample]
    test: list[LabelledExample]
    labels: list[str]
    columns: tuple[str, ...]
    left_out: dict[str, int]
    """Rows by reason: `copies` of a test row in training, and `validation` rows beside a test split."""
    language: str | None

    def __str__(self) -> str:
        sizes = f"{len(self.train):,} row(s) to train on and {len(self.test):,} to score"
        unused = "".join(f", {count:,} left out as {reason}" for reason, count in self.left_out.items() if count)
        return f"{len(self.labels)} labels of {' and '.join(self.columns)}, {sizes}{unused}"


def read_labelled(path: Path, encoding: str) -> LabelledData:
    rows = list(read_benchmark_rows(path, encoding, ("label",), _COLUMNS))
    names = {"", *(name for row in rows for name in row.fields)}
    if not (columns := next((tuple(filter(None, pair)) for pair in _TEXTS if names.issuperset(pair)), None)):
        raise UserError(f"{path} has no text. {_COLUMNS}")
    splits: dict[str, list[LabelledExample]] = {name: [] for name in _SPLITS.values()}
    for row in rows:
        example = LabelledExample(tuple(row.text((name,)) for name in columns), _parse_label(row))
        splits[_parse_split(row) if "split" in names else _draw_split(example)].append(example)
    test = splits["test"] or splits.pop("validation")
    scored = {frozenset(example.content) for example in test}  # a pair also in the other order
    train = [example for example in splits["train"] if frozenset(example.content) not in scored]
    labels = sorted({example.label for example in train + test})
    _check_labels(path, labels, len(rows))
    for purpose, examples in (("train on", train), ("score", test)):
        if len({example.label for example in examples}) < 2:
            fix = "Check its split column." if "split" in names else "Add rows, or a split column."
            raise UserError(f"{path} has {len(examples):,} row(s) to {purpose}, with fewer than two labels. {fix}")
    left_out = {"copies": len(splits["train"]) - len(train), "validation": len(splits.get("validation", ()))}
    return LabelledData(train, test, labels, columns, left_out, find_file_language([row.language for row in rows]))


def get_majority_share(examples: list[LabelledExample]) -> float:
    """Return the accuracy of always giving the commonest label."""
    return max(Counter(example.label for example in examples).values()) / len(examples)


def _parse_label(row: BenchmarkRow) -> str:
    """A table may spell one label as 1 and 1.0, or as True and TRUE."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", row.text(("label",)).casefold())


def _parse_split(row: BenchmarkRow) -> str:
    if (name := row.text(("split",)).lower()) not in _SPLITS:
        raise UserError(f"{row.place}: its split is '{name[:40]}'. It must be train, validation or test.")
    return _SPLITS[name]


def _draw_split(example: LabelledExample) -> str:
    """Go by the first text alone, so that a premise stays on one side with all of its hypotheses."""
    return "test" if is_held_out(example.content[0], TEST_SHARE, 0) else "train"


def _check_labels(path: Path, labels: list[str], rows: int) -> None:
    is_scale = len(labels) > 20 and all(re.fullmatch(r"-?\d*[.,]?\d+", label) for label in labels)
    is_scale &= not all(label.lstrip("-").isdigit() for label in labels)
    if is_scale or len(labels) > min(MAX_LABELS, max(2, rows // 2)):
        raise UserError(
            f"{path} has {len(labels):,} different labels in {rows:,} rows, such as '{labels[-1][:40]}'. A probe tells "
            f"up to {MAX_LABELS} classes apart, and predicts neither numbers nor free text."
        )
