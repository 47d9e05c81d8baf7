"""A model's card for the Hub."""

from pathlib import PurePath

from llm_foundry.shared.utils.formatting import escape_markdown, format_list, format_number
from llm_foundry.tools.reporting.card_parts import (
    UNSTATED,
    render_card,
    render_commands,
    render_rows,
    render_section,
    render_stages,
)
from llm_foundry.tools.reporting.formatting import format_energy, format_mass
from llm_foundry.tools.reporting.lineage import A_MODEL
from llm_foundry.tools.reporting.mixtures import render_mixture
from llm_foundry.tools.reporting.models import METHODS, ModelSummary
from llm_foundry.tools.reporting.run import RunReport
from llm_foundry.tools.reporting.stages import list_languages, sort_topologically

_PIPELINES = {"ForCausalLM": "text-generation", "ForMaskedLM": "fill-mask", "Classification": "text-classification"}


def render_model_card(run: RunReport, model: ModelSummary) -> str:
    stage, chain, lineage = model.stage, model.stage.chain(), model.lineage
    bases = list(dict.fromkeys(str(name) for each in lineage for name in each.manifest.get("base_models", ())))
    adaptations = [each.table for each in run.adaptations if stage in each.models]
    languages = [*list_languages(chain), *(code for table in adaptations for code in table.languages)]
    header = {
        "library_name": "transformers",
        "pipeline_tag": next((tag for end, tag in _PIPELINES.items() if model.architecture.endswith(end)), None),
        "language": sorted({code.split("_")[0] for code in languages}),
        "base_model": bases,
        "tags": ["llm-foundry"],
    }
    shape = [("Parameters", format_number(model.parameters))] if model.parameters else []
    methods = escape_markdown(", then ".join(model.methods))
    parts = [f"# {escape_markdown(stage.name)}", f"A model made with LLM Foundry, by {methods}."]
    borrowed = [each.name for each in lineage if A_MODEL in each.outside]
    folders = [PurePath(path).name for each in lineage if each.name in borrowed for path in each.values("--model")]
    if bases or folders:
        parts.append(f"It is based on {escape_markdown(format_list(bases or folders))}.")
    if borrowed:
        parts.append(f"{escape_markdown(format_list(borrowed))} used a model that the run's folder does not hold.")
    for each in lineage:
        for teacher in each.values("--teacher"):
            named = each.teacher.name if each.teacher else PurePath(teacher).name
            parts.append(f"{escape_markdown(each.name)} was distilled from {escape_markdown(named)}.")
        if each.partly:
            name, origins = map(escape_markdown, (each.name, format_list([parent.name for parent in each.partly])))
            parts.append(f"{name} took a checkpoint of {origins}, whose figures below are of its whole run.")
    tables = [part for table in adaptations for part in table.render_table()]
    parts += [UNSTATED, *render_section("Adaptation", *tables)]
    parts += render_section("Model", render_rows(["", "Value"], shape + (model.shape or [])))
    trainings = [each for each in run.trainings if each.stage in lineage]
    facts = {each.stage: dict(each.facts) for each in trainings}
    labels = list(dict.fromkeys(label for own in facts.values() for label in own))
    cells = {each: [own.get(label, "") for label in labels] for each, own in facts.items()}
    rows = [[each.name, METHODS.get(each.script, ""), *own] for each, own in cells.items()]
    changed = [(each.stage.name, change) for each in trainings for change in each.changes]
    changes = [f"- {escape_markdown(name)}. {escape_markdown(change)}" for name, change in changed]
    parts += render_section("Training", render_rows(["Stage", "Method", *labels], rows), "\n".join(changes))
    parts += render_section("Mixture", *render_mixture(lineage))
    parts += render_section("Data", *render_stages(sort_topologically(lineage, lambda each: each.sources)))
    bars = [(panel, bar) for panel in run.panels for bar in panel.scores if bar.model is stage]
    rows = [[on.task, on.metric, ", ".join([bar.text, *bar.remarks]), format_number(bar.items)] for on, bar in bars]
    scores = render_rows(["Task", "Metric", "Score ± standard error", "Items"], rows)
    parts += render_section("Evaluation", scores or "The run's folder holds no scores for these weights.")
    measured = [(each.stage.name, each.summary) for each in trainings if "energy_kwh" in each.summary]
    rows = [[name, format_energy(it["energy_kwh"]), format_mass(it.get("emissions_kg", 0))] for name, it in measured]
    estimates = render_rows(["Stage", "Energy", "Emissions (CO₂e)"], rows)
    note = "These are CodeCarbon's estimates. Other stages were not measured." if rows else "It was not measured."
    return render_card(header, [*parts, *render_section("Energy", estimates, note), *render_commands(chain)])
