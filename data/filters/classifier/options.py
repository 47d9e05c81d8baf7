"""The settings of both scripts, and what a trained classifier answers."""

from dataclasses import dataclass
from typing import ClassVar

MIN_SCORE, MAX_SCORE = 1, 5
LABEL_KEY = "label"  # for the likeliest label, if none is the score
POOL, GOOD = "pool", "good"  # the labels of a classifier that learnt from --positives


def to_int_score(output: float) -> int:
    """Return the score from 1 to 5 that an output stands for."""
    return min(max(round(output) + MIN_SCORE, MIN_SCORE), MAX_SCORE)


@dataclass(frozen=True)
class ClassifierOptions:
    """Settings of train_classifier.py."""

    ALWAYS_RECORDED: ClassVar = ["score_key", "max_length", "global_batch_size", "learning_rate", "epochs", "holdout"]
    ALWAYS_RECORDED += ["eval_steps", "freeze_backbone", "bf16", "seed"]

    model: str | None = None
    positives: list[str] | None = None
    max_examples: int = 20_000
    score_key: str = "score"
    max_length: int = 512
    global_batch_size: int = 256
    batch_size: int = 32
    learning_rate: float = 3e-4
    epochs: int = 20
    holdout: float | None = None
    eval_steps: int = 1000
    freeze_backbone: bool = False
    bf16: bool = False
    seed: int = 0


@dataclass(frozen=True)
class AnnotationOptions:
    """Settings of run_classifier.py."""

    ALWAYS_RECORDED: ClassVar = ["score_key", "int_score_key", "min_score", "max_length", "bf16"]

    model: str | None = None
    label: str | None = None
    score_key: str = "score"
    int_score_key: str = "int_score"
    min_score: float | None = None
    keep_top: float | None = None
    max_length: int | None = None
    batch_size: int = 32
    bf16: bool = False
