"""Writes the report and the cards, as a stage."""

from dataclasses import replace
from typing import Any

from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.stages.decision import find_last_manifest
from llm_foundry.shared.stages.fingerprint import StageJob
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.logs import log
from llm_foundry.tools.reporting.cards import render_model_card
from llm_foundry.tools.reporting.dataset_card import render_dataset_card
from llm_foundry.tools.reporting.page import render_page
from llm_foundry.tools.reporting.rendering import PAGE
from llm_foundry.tools.reporting.run import ReportOptions, RunReport

MODEL_CARD, DATASET_CARD = "model-card.md", "dataset-card.md"


def write_report(options: ReportOptions, out: OutputOptions) -> None:
    if out.output.resolve() == options.input.resolve():
        raise UserError(f"--output must not be the run's folder itself. Take {out.output / 'report'}.")
    run = RunReport.read(options, out.output)
    files = {PAGE: render_page(run)}
    files |= {MODEL_CARD: render_model_card(run, run.model)} if run.model else {}
    files |= {DATASET_CARD: render_dataset_card(run.dataset, run.corpora)} if run.dataset else {}

    def work(folder: OutputDir) -> dict[str, Any]:
        for name, content in files.items():
            folder.write_text(name, content)
        for stage in run.stages:
            if stage.state != "finished" or stage.notes:
                log.warning(" ".join([f"{stage.name} is {stage.state}.", *stage.notes]))
        log.info(f"{MODEL_CARD} is of {run.model.stage.name}" if run.model else "No model is finished, so no card")
        log.info(f"{DATASET_CARD} is of {run.dataset.name}" if run.dataset else "No data set is finished, so no card")
        return {"kind": "report", "counts": {"stages": len(run.stages)}}

    # Unfinished stages have no fingerprint, so the report is known by what it says. It replaces an earlier one.
    inputs = [{"name": "the run", "hash": digest(files)}]
    job = StageJob(out.script, {"excerpts": options.excerpts}, inputs, [options.input])
    is_report = (find_last_manifest(out.output) or {}).get("script") == out.script
    run_stage(job, replace(out, overwrite=out.overwrite or is_report), work)
    log.info(f"The report is {out.output / PAGE}")
