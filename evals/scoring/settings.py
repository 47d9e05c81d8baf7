"""What a sweep is asked for: the settings that move a score, and the options that do not."""

import argparse
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args
from llm_foundry.shared.models.language_id import GLOTLID
from llm_foundry.shared.utils.decoding import AUTO
from llm_foundry.shared.utils.errors import UserError

# Arguments of the harness that something else gives.
_RESERVED_KEYS = {
    **dict.fromkeys(("pretrained", "revision"), "--model"),
    **dict.fromkeys(("max_length", "max_model_len"), "--max-length"),
    **dict.fromkeys(("tensor_parallel_size", "parallelize"), "--gpus-per-model"),
    **dict.fromkeys(("max_gen_toks", "max_new_tokens", "max_tokens"), "--max-new-tokens"),
    "dtype": "--dtype",
    "batch_size": "--batch-size",
    "add_bos_token": "--add-bos",
    "think_end_token": "--think-end-token",
    **dict.fromkeys(("token", "hf_token", "use_auth_token"), "the variable HF_TOKEN"),
}


@dataclass(frozen=True)
class EvalSettings:
    """The settings that change a score, and so enter its key."""

    backend: str = "transformers"
    dtype: str = "auto"
    num_fewshot: int | None = None
    limit: int | None = None
    apply_chat_template: bool = False
    system_prompt: str | None = None
    add_bos: bool | None = None
    max_length: int | None = None
    window_bytes: int | None = None
    max_new_tokens: int | None = None
    think_end_token: str | None = None
    gen_kwargs: dict[str, Any] = field(default_factory=dict)
    model_args: dict[str, Any] = field(default_factory=dict)
    seed: int = 1234  # the harness's
    lid_model: str = GLOTLID
    probe_seeds: int = 5
    probe_epochs: int | None = None
    probe_learning_rate: float = 3e-5
    probe_batch_size: int = 16

    ALWAYS_RECORDED: ClassVar = ["backend", "dtype", "num_fewshot", "limit", "apply_chat_template", "system_prompt"]
    ALWAYS_RECORDED += ["add_bos", "max_length", "max_new_tokens", "think_end_token", "gen_kwargs", "model_args"]
    ALWAYS_RECORDED += ["seed"]

    @classmethod
    def from_args(cls, args: Args) -> "EvalSettings":
        tables = {"gen_kwargs": dict(args.gen_kwargs or ()), "model_args": dict(args.model_args or ())}
        settings = replace(args.options(cls), gen_kwargs=tables["gen_kwargs"], model_args=tables["model_args"])
        for name, table in tables.items():
            for key in table.keys() & _RESERVED_KEYS.keys():
                raise UserError(f"--{name.replace('_', '-')} cannot set {key}. Use {_RESERVED_KEYS[key]}.")
        if settings.add_bos and settings.apply_chat_template:
            raise UserError("--add-bos is for plain prompts. As in training, a chat template writes its own BOS.")
        if settings.max_length and (settings.max_new_tokens or 0) >= settings.max_length:
            raise UserError("--max-new-tokens leaves no room for a prompt within --max-length.")
        if not 0 < settings.probe_learning_rate < 1:
            raise UserError("--probe-learning-rate must lie between 0 and 1, as 3e-5 does.")
        return settings

    def select(self, is_probe: bool) -> "EvalSettings":
        """Return those of a probe, or of any other benchmark, so that a change to one kind's spares the other."""
        shared = ("dtype", "limit", "add_bos", "max_length", "model_args", "seed")
        kept = [name for name in vars(self) if name in shared or name.startswith("probe_") == is_probe]
        return EvalSettings(**{name: getattr(self, name) for name in kept})


@dataclass(frozen=True)
class EvalOptions:
    """What to score and how to run it, none of which changes a score."""

    model: list[str]
    output: Path
    benchmarks: list[str] | None = None
    language: list[str] | None = None
    probe: list[str] | None = None
    include_path: list[Path] | None = None
    encoding: str = AUTO
    dry_run: bool = False
    download_only: bool = False
    batch_size: int | str = "auto"
    gpus_per_model: int = 1
    workers: int | None = None
    shard: str | None = None
    worker: str | None = None
    command: str = ""
    argv: Sequence[str] = field(default=(), repr=False)

    def list_languages(self) -> list[str]:
        return [word for listed in self.language or () for word in listed.split(",") if word.strip()]

    def get_shard(self) -> slice:
        """Return which of the models are this process's."""
        if self.shard != "array":
            first, count = map(int, (self.shard or "0/1").split("/"))
            return slice(first, None, count)
        if "SLURM_ARRAY_TASK_ID" not in os.environ:
            raise UserError("--shard array is for a Slurm job array. Elsewhere, give I/N.")
        own, low, high, count = (int(os.environ[f"SLURM_ARRAY_TASK_{key}"]) for key in ("ID", "MIN", "MAX", "COUNT"))
        if high - low + 1 != count:
            raise UserError("--shard array needs tasks that are numbered without gaps, as in --array=0-7.")
        return slice(own - low, None, count)


def assignment(text: str) -> tuple[str, Any]:
    """Read KEY=VALUE. A value is JSON, or else plain text."""
    key, equals, value = text.partition("=")
    if not equals or not key.isidentifier() or re.search(r",\w+=", value):
        raise argparse.ArgumentTypeError("write each as KEY=VALUE, with spaces between them")
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return key, value


def batch_size(text: str) -> int | str:
    return text if text == "auto" else flags.at_least(1)(text)


def shard(text: str) -> str:
    if text != "array" and not ((match := re.fullmatch(r"(\d+)/(\d+)", text)) and int(match[1]) < int(match[2])):
        raise argparse.ArgumentTypeError(f"'{text}' is neither 'array' nor I/N with I below N")
    return text
