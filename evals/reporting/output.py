"""The output of a stage that reads scores. They grow, and it costs seconds, so it replaces its earlier output."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.stages.fingerprint import StageJob
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.utils.errors import UserError


def check_output(inputs: list[Path], out: OutputOptions, suggestion: str) -> None:
    if out.output.resolve() in (path.resolve() for path in inputs):
        raise UserError(f"--output must not be the folder of scores itself. Take {out.output / suggestion}.")


def run_replacing(job: StageJob, out: OutputOptions, work: Callable[[OutputDir], dict[str, Any]]) -> None:
    is_own = (find_manifest(out.output) or {}).get("script") == out.script
    run_stage(job, replace(out, overwrite=out.overwrite or is_own), work)
