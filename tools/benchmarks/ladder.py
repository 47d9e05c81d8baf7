"""Forecast a run of ten times the compute of a ladder's largest rung, and then train that run.

    python tools/benchmarks/ladder.py --input portuguese.jsonl.gz --output runs/ladder

The models are Llamas of two layers, trained with Muon on 16 rows of 64 tokens a step. The same command continues.
"""

import json
import math
import runpy
from pathlib import Path
from typing import Any

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.stages.metrics import METRICS, read_metrics
from llm_foundry.shared.utils.files import read_json, write_json
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.tools.benchmarks.measure import run_script, to_overrides
from llm_foundry.tools.pipeline.scripts import Script

VOCABULARY, SEQ_LEN, STEP_TOKENS, TIMES = 1024, 64, 1024, 10


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add, count = parser.add_argument, flags.at_least(1)
    add("--input", nargs="+", required=True, help="text, as for any stage")
    add("--output", type=flags.local_path, required=True, help="folder for the data, the ladder and the large run")
    add("--widths", nargs="+", type=count, default=[16, 24, 32, 48], help="of the rungs")
    add("--steps", nargs="+", type=count, default=[400, 640, 1000, 1600], help="of the rungs")
    add("--width", type=count, default=96, help="of the large run, whose length then follows")
    add("--seed", type=flags.at_least(0), default=0, help="of all runs")
    add("--forecast-only", action="store_true", help="stop before the large run")
    return parser


def prepare(inputs: list[str], root: Path) -> None:
    run_script("tokenizer/train_bpe", input=inputs, output=root / "tok", vocab_size=VOCABULARY)
    run_script("data/tokenization/encode", input=inputs, output=root / "tokens", tokenizer=root / "tok")
    run_script("data/tokenization/split", input=root / "tokens", output=root / "split", validation=0.05)
    for half in ("train", "validation"):
        source = root / "split" / half
        run_script("data/tokenization/pack", input=source, output=root / half, seq_len=SEQ_LEN, strategy="concat")


def describe_run(width: int) -> list[str]:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "initializer_range": round(0.5 / width**0.5, 3)}
    rates = {"optim": "muon", "learning_rate": 0.01, "decay_ratio": 0.2}
    model = to_overrides("model", num_hidden_layers=2, num_attention_heads=2, **sizes)
    return model + to_overrides("training", eval_max_rows=1000, eval_steps=10**6, **rates)


def count_parameters(width: int) -> int:
    return VOCABULARY * width + 26 * width**2 + 5 * width


@script(build_parser, extra="tests")
def main(args: Args) -> None:
    prepare(args.input, root := args.output.resolve())
    common: dict[str, Any] = {"config": str(ROOT / "distributed/configs/tiny.toml")}
    common |= {"datasets": str(root / "train"), "validation": str(root / "validation")}
    trainer = {"script": "train", "flags": common | {"checkpoint": "${output}/checkpoints", "set": "${set}"}}
    write_json(root / "recipe.json", {"variables": {"set": []}, "steps": {"trained": trainer}})

    parameters = count_parameters(args.width)
    steps = math.ceil(TIMES * max(args.steps) * count_parameters(max(args.widths)) / parameters)
    ladder = {"steps": args.steps, "forecasts": [{"parameters": parameters, "tokens": steps * STEP_TOKENS}]}
    sizes = {f"width-{width}": {"set": describe_run(width)} for width in args.widths}
    write_json(root / "rungs.json", {"recipe": "recipe.json", "seeds": [args.seed], "sizes": sizes, "ladder": ladder})
    Script("tools/experiment.py").run(root / "rungs.json", "--output", root / "ladder")
    fitted = read_json(root / "ladder/ladder.json")
    print(json.dumps({key: fitted[key] for key in ("held_out", "forecasts")}, indent=2), flush=True)
    if args.forecast_only:
        return

    large, settings = root / "large", [*describe_run(args.width), f"training.max_steps={steps}"]
    folders = {"checkpoint": large / "checkpoints", "output": large / "model"}
    run_script("distributed/train", **common, **folders, seed=args.seed, set=settings)
    loss = list(read_metrics(large / "model" / METRICS))[-1]["eval_loss"]
    print(json.dumps({"loss": loss, "error": fitted["forecasts"][0]["loss"] / loss - 1}, indent=2))


if __name__ == "__main__":
    main()
