"""What adapt.toml gains and forgets: in full, without each of its steps, and beside continued-pretraining.toml.

    python tools/benchmarks/adaptation.py --input portuguese --language pt --old-text english.jsonl --output measured

The laptop preset runs here, on one model. Every variant trains on as many tokens as the whole recipe does in learning
its rows and in training. The same command continues.
"""

import json
import runpy
import shutil
from pathlib import Path
from typing import Any

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.stages.manifest import MANIFEST
from llm_foundry.shared.utils.files import read_json
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.tools.benchmarks.measure import describe_machine, run_script
from llm_foundry.tools.pipeline.recipe import RecipeStep, parse_assignments, read_recipe, select_steps
from llm_foundry.tools.pipeline.scripts import Script

ADAPT, CONTINUED = (ROOT / f"tools/recipes/{name}.toml" for name in ("adapt", "continued-pretraining"))
LEFT_OUT: dict[str, dict[str, Any]] = {
    "no-extension": {"add": 0},
    "no-learned-rows": {"rows_input": ""},
    "no-replay": {"replay_weight": 0, "replay_chats_weight": 0},
}
REPLACED = "continued-pretraining"


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a small instructed model")
    add("--input", nargs="+", required=True, help="text in the new language")
    flags.add_language_flag(parser)
    add("--old-text", required=True, metavar="FILE", help="real text in the model's language, which is only scored")
    add("--output", type=flags.local_path, required=True, help="folder for the runs and their scores")
    add("--set", nargs="+", default=[], metavar="NAME=VALUE", help="variables of adapt.toml")
    add(
        "--vocab-size", type=flags.at_least(1), default=8192, metavar="N", help="of the tokenizer that replaces the old"
    )
    variants = [*LEFT_OUT, REPLACED]
    add("--variants", nargs="*", choices=variants, default=variants, help="to run beside the whole recipe")
    return parser


def run_recipe(recipe: Path, output: Path, variables: dict[str, Any], *more: str) -> None:
    listed = ((name, value if isinstance(value, list) else [value]) for name, value in variables.items())
    assignments = [f"{name}={value}" for name, values in listed for value in values]
    Script("tools/run.py").run(recipe, "--output", output, *more, "--set", *assignments)


def get_flags(step: RecipeStep) -> Args:
    return step.script.parser().parse(step.argv)


def train_variant(name: str, whole: Path, variables: dict[str, Any], steps: dict[str, RecipeStep], size: int) -> Path:
    """Train one variant from the whole run's text and replay data, and return its model."""
    output, learned, trained = whole.parent / name, get_counts(whole / "transplanted"), get_counts(whole / "trained")
    all_steps = round(trained["steps"] * (1 + learned["tokens"] / trained["tokens"]))
    if name == REPLACED:
        training = get_flags(steps["trained"])
        own = [each for each in training.set if each.startswith("training.") and "max_steps" not in each]
        given = {"model": variables["model"], "input": whole / "clean", "benchmarks": whole / "held-out"}
        given |= {"vocab_size": size, "seq_len": get_flags(steps["packed/text"]).seq_len, "held_out": 0.01}
        run_recipe(CONTINUED, output, given, "--until", "packed/train")
        ours, theirs = (read_json(each / MANIFEST)["fill"] for each in (whole / "packed/text", output / "packed/train"))
        given |= {"config": training.config, "steps": round(all_steps * ours / theirs), "set": own}
        run_recipe(CONTINUED, output, given, "--until", "trained")
        return output / "trained"
    keeps_rows = name == "no-replay"
    reused = [step for step in steps if step.startswith("own/") or (keeps_rows and step == "transplanted")]
    for step in select_steps(list(steps.values()), reused):
        if not (output / step.name).exists():
            shutil.copytree(whole / step.name, output / step.name)
    changes = LEFT_OUT[name] | {"steps": trained["steps"] if keeps_rows else all_steps}
    run_recipe(ADAPT, output, variables | changes, "--preset", "laptop", "--until", "adapted")
    return output / "adapted"


def get_counts(stage: Path) -> dict[str, Any]:
    return dict(read_json(stage / MANIFEST)["counts"])


def measure(args: Args) -> dict[str, Any]:
    root = args.output.absolute()
    variables = {"model": args.model, "input": args.input, "language": args.language} | parse_assignments(args.set)
    others = variables.get("benchmarks", [])
    variables["benchmarks"] = [args.old_text, *([others] if isinstance(others, str) else others)]
    run_recipe(ADAPT, whole := root / "whole", variables, "--preset", "laptop")
    steps = {step.name: step for step in read_recipe(ADAPT, whole, variables, "laptop")}
    stores, compared = [whole / "scores", whole / "replies"], get_flags(steps["comparison"]).compare
    tokens = {"whole": get_counts(whole / "transplanted")["tokens"] + get_counts(whole / "trained")["tokens"]}
    for name in args.variants:
        model = train_variant(name, whole, variables, steps, args.vocab_size)
        tokens[name] = sum(get_counts(stage).get("tokens", 0) for stage in model.parent.glob("tra[in]*ed"))
        for step in (steps["scores"], steps["replies"]):
            argv, first = list(step.argv), step.argv.index("--model") + 1
            argv[first : first + len(get_flags(step).model)] = [f"{name}={model}"]
            step.script.run(*argv, "--output", store := root / name / f"final-{step.name}")
            stores.append(store)
    run_script(
        "evals/report", input=stores, compare=[*compared, *args.variants], new=args.language, output=root / "all"
    )
    seconds = sum(read_json(step.output / MANIFEST).get("seconds", 0) for step in steps.values() if step.output)
    return {
        "machine": describe_machine(),
        "minutes_of_the_whole_recipe": round(seconds / 60, 1),
        "trained_on_tokens": tokens,
        "models": {step["model"]: summarize(step) for step in read_json(root / "all/adaptation.json")["steps"]},
    }


def summarize(step: dict[str, Any]) -> dict[str, Any]:
    """Return a model's figures, each as its value, its change against the original and the change's interval."""
    figures = step["figures"] | step["tasks"]
    return {name: [each["value"], each["change"], each["interval"]] for name, each in figures.items()}


@script(build_parser, extra="tests")
def main(args: Args) -> None:
    print(json.dumps(measure(args), indent=2))


if __name__ == "__main__":
    main()
