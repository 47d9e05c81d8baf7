"""The stage that has a model answer gym rows, and scores it.

A prompt is one user turn, encoded as in training. Each row gains `completion`, `sample` and `finished`. If the template
ends the prompt with <think>, the completion begins with that tag, as in GRPO. Of the model's own generation settings,
only the stop tokens apply. Sampled results depend on the seed and the batch size. Results are saved every 256 rows, and
a killed job continues from there.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any

from llm_foundry.alignment.gym.grading.completions import has_same_score, score_record, to_gym_row
from llm_foundry.alignment.gym.grading.report import ScoreCounts, get_reward_settings, print_report, write_report
from llm_foundry.alignment.gym.scoring import FORMAT_VERSION
from llm_foundry.alignment.gym.stored import get_rule_settings
from llm_foundry.shared.chats.reasoning import get_think_prefix
from llm_foundry.shared.flags import InputOptions, OutputOptions, check_samples
from llm_foundry.shared.inputs.records import Record, read_records
from llm_foundry.shared.inputs.units import Unit
from llm_foundry.shared.models.files import hash_model_files, resolve_model_folder
from llm_foundry.shared.record_stage import RecordPlan, UnitOutput, plan_records
from llm_foundry.shared.serving.sampler import Sampler, SamplerOptions
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.utils.errors import BadChat, UserError
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.progress import show_progress
from llm_foundry.shared.utils.seeds import derive_seed

ROWS_PER_WINDOW = 256  # generated together, and saved, so that a killed job loses little


def assess(reading: InputOptions, out: OutputOptions, options: SamplerOptions) -> None:
    check_samples(options.samples, options.temperature)
    model = resolve_model_folder(options.model)
    settings = settings_of(options) | {"model": hash_model_files(model), "row_version": FORMAT_VERSION}
    settings |= get_reward_settings(out.output) | get_rule_settings(out.output, has_same_score)
    if not options.temperature:  # then the batches change nothing but rounding, so a job that ran out of memory goes on
        del settings["batch_size"]
    plan = plan_records(out.script, settings, reading, out, [str(model)])
    options = replace(options, model=str(model))
    run_stage(plan.job, out, lambda folder: _assess_units(plan, folder, options, out.keep_rejected))
    print_report(out.output)


def _assess_units(plan: RecordPlan, folder: OutputDir, options: SamplerOptions, keep_rejected: str) -> dict[str, Any]:
    # Every row is checked before the model loads.
    total = sum(bool(to_gym_row(record)) for unit in plan.units for record in read_records(unit, plan.reading, None))
    sampler, done, counts = Sampler(options), 0, []
    with show_progress("assess", total) as report:

        def advance(rows: int) -> None:
            nonlocal done
            report(done := done + rows)

        for unit in plan.units:
            with UnitOutput(folder, unit.name, keep_rejected) as output:
                more = _assess_unit(plan, unit, output, sampler, advance)
            counts.append(output.counts() | more)
    if total and not any(each["written"] for each in counts):
        raise UserError(
            f"No prompt fits the model's context of {sampler.context:,} tokens together with --max-new-tokens "
            f"{options.max_new_tokens:,}. Lower that, or take easier tasks."
        )
    entries = plan.entries(counts)
    if too_long := entries["counts"]["rejected"].get("too_long"):
        log.warning(f"{too_long:,} prompt(s) do not fit the model's context, and are left out of the pass rates.")
    write_report(folder, entries["counts"])
    return {"kind": "records", **entries}


def _assess_unit(
    plan: RecordPlan, unit: Unit, output: UnitOutput, sampler: Sampler, advance: Callable[[int], None]
) -> dict[str, Any]:
    records = output.records(unit, plan.reading, lambda share: None)
    scores, samples = ScoreCounts(), sampler.options.samples
    for number, window in enumerate(iter(lambda: list(islice(records, ROWS_PER_WINDOW)), [])):
        asked: list[tuple[Record, int, list[int]]] = []
        for record in window:
            try:
                ids = sampler.encode(to_gym_row(record)["prompt"])
            except BadChat as problem:
                raise UserError(f"The model's chat template refuses row {record.id}: {problem.args[1]}.") from None
            if sampler.fits(ids):
                asked += [(record, sample, ids) for sample in range(samples)]
                output.read += samples - 1  # each sample is accounted for as a record
            else:
                output.reject(record, "too_long")
                scores.add_length(to_gym_row(record), "too_long")
        name, marks = f"{unit.name}-{number}", OutputDir(output.folder.root)
        if (saved := marks.get_result(name, plan.job.fingerprint)) is None:
            seed = derive_seed(sampler.options.seed, name)
            saved = {"completions": sampler.complete([ids for _, _, ids in asked], seed) if asked else []}
            marks.mark_done(name, plan.job.fingerprint, saved)
        advance(len(window))
        for (record, sample, ids), (generated, finished) in zip(asked, saved["completions"], strict=True):
            text = get_think_prefix(sampler.tokenizer, ids) + generated
            output.write(score_record(record, text, scores, sample=sample, completion=text, finished=finished))
            output.totals["cut_off"] += not finished
    return dict(scores.counts)
