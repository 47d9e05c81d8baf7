"""Count the completions after which a small model passes 90% of a gym task: under GRPO, and distilled on-policy.

    python tools/benchmarks/distill.py

Both start from the model of grpo.py here, which knows the format of a reply and no answer. The teacher is that model,
fine-tuned on the right answers. Pass rates are greedy, on the gym's test split.

Distillation uses the forward KL divergence and 16 completions a step, an eighth of GRPO's. The pass rate is checked
every ten steps. A run takes two and a half minutes of one core.
"""

import json
import runpy
import tempfile
import time
from pathlib import Path
from typing import Any

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.tools.benchmarks import grpo
from llm_foundry.tools.benchmarks.measure import run_script, to_overrides

TARGET = 90
MILESTONE_STEPS = 10
TEACHER = {"per_device_train_batch_size": 32, "learning_rate": 1e-3, "logging_steps": 100}
DISTILL = grpo.GRPO | {"per_device_train_batch_size": 16, "beta": 0.0}


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add = parser.add_argument
    add("--task", default="last_digit", help="of the gym, at difficulty 1")
    add("--language", default="en")
    add("--steps", type=flags.at_least(MILESTONE_STEPS), default=300, help="of each method, and of the teacher's SFT")
    add("--warm-up", type=flags.at_least(1), default=100, metavar="STEPS", help="of pretraining, and of SFT")
    add("--count", type=flags.at_least(32), default=3000, help="rows to train on; a quarter as many are drawn to test")
    flags.add_seed_flag(parser, "the rows, the models and their training")
    return parser


def measure(folder: Path, test: list[dict[str, Any]], steps: int, batch: int) -> dict[str, Any]:
    """Return the completions up to the first milestone that reaches the target, if any does, and the final rate."""

    def get_rate(model: Path) -> float:
        return grpo.get_pass_rate(test, grpo.generate_replies(model, test))

    milestones = range(MILESTONE_STEPS, steps + 1, MILESTONE_STEPS)
    first = next((step for step in milestones if get_rate(folder / f"milestones/step-{step}") >= TARGET), None)
    return {"completions_to_target": first and first * batch, "completions": steps * batch, "final": get_rate(folder)}


@script(build_parser, extra="tests")
def main(args: Args) -> None:
    started = time.process_time()
    common = {"max_steps": args.steps, "use_cpu": True, "seed": args.seed}
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        train, test = grpo.generate_tasks(root, args.task, args.language, args.count, args.seed)
        warm, teacher, solved = (
            grpo.train_warm_model(root, train, args.warm_up, args.seed),
            root / "teacher",
            root / "solved.jsonl",
        )
        solved.write_text(
            "".join(json.dumps({"prompt": row["prompt"], "completion": row["solution"]}) + "\n" for row in train)
        )
        run_script(
            "alignment/sft", model=warm, input=solved, output=teacher, set=to_overrides("training", **TEACHER | common)
        )
        found: dict[str, Any] = {"test_prompts": len(test)}
        for label, model in (("before", warm), ("teacher", teacher)):
            found[label] = grpo.get_pass_rate(test, grpo.generate_replies(model, test))
        for method, own, more in (
            ("grpo", grpo.GRPO, {}),
            ("distill", DISTILL, {"teacher": teacher, "on_policy": True}),
        ):
            settings = to_overrides("training", **own | common, milestone_steps=MILESTONE_STEPS)
            run_script(
                f"alignment/{method}", model=warm, input=root / "train", output=root / method, set=settings, **more
            )
            found[method] = measure(root / method, test, args.steps, int(own["per_device_train_batch_size"]))
    print(json.dumps(found | {"cpu_seconds": round(time.process_time() - started)}, indent=2))


if __name__ == "__main__":
    main()
