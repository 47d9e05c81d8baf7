"""Find the steps that Muon needs to reach AdamW's final validation loss.

    python tools/benchmarks/muon.py --input portuguese.jsonl.gz

The rates are swept on distributed/configs/tiny.toml with seed 0, and the best are compared on other seeds.
Each run has a whole schedule, since the middle of a long run, at its full rate, says little about a short one's end.
"""

import json
import runpy
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.stages.metrics import METRICS, read_metrics
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.tools.benchmarks.measure import run_script, to_overrides

FIRST_SHARE, SHORTER_SHARES, LONGER_SHARES = 0.54, (0.4, 0.3, 0.2), (0.6, 0.8, 1.0)


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add = parser.add_argument
    add("--input", nargs="+", required=True, help="text, as for any stage")
    add("--steps", type=flags.at_least(1), default=450, help="of AdamW")
    add("--adamw-rates", nargs="+", type=float, default=[1e-3, 2e-3, 4e-3, 8e-3], help="to sweep")
    add("--muon-rates", nargs="+", type=float, default=[0.005, 0.01, 0.02, 0.04], help="to sweep")
    what = "to sweep for the weights that Muon leaves to AdamW"
    add("--other-rates", nargs="+", type=float, default=[2e-3, 6e-3, 1.6e-2, 4e-2], help=what)
    add("--seeds", nargs="+", type=flags.at_least(1), default=[1, 2, 3], help="to compare on")
    return parser


def prepare(inputs: list[str], root: Path) -> None:
    run_script("tokenizer/train_bpe", input=inputs, output=root / "tok", vocab_size=4096, allow_smaller=True)
    run_script("data/tokenization/encode", input=inputs, output=root / "tokens", tokenizer=root / "tok")
    run_script("data/tokenization/split", input=root / "tokens", output=root / "split", validation=0.02)
    for half in ("train", "validation"):
        run_script("data/tokenization/pack", input=root / "split" / half, output=root / half, seq_len=128)


def measure_final_loss(root: Path, steps: int, **training: object) -> float:
    with tempfile.TemporaryDirectory() as folder:
        run_script(
            "distributed/train",
            config=ROOT / "distributed/configs/tiny.toml",
            checkpoint=f"{folder}/checkpoints",
            datasets=root / "train",
            validation=root / "validation",
            output=f"{folder}/model",
            set=to_overrides("training", **training, max_steps=steps, save_steps=steps),
        )
        return float(round(list(read_metrics(Path(folder, "model", METRICS)))[-1]["eval_loss"], 4))


def compare(root: Path, args: Args) -> dict[str, Any]:
    first = max(1, round(FIRST_SHARE * args.steps))
    found: dict[str, Any] = {"adamw_steps": args.steps, "muon_steps_in_sweeps": first}

    def sweep(name: str, key: str, rates: list[float], steps: int, **training: object) -> dict[str, Any]:
        """Return `training` with the best of `rates` for `key`."""
        if len(rates) > 1:
            losses = found[name] = {rate: measure_final_loss(root, steps, **training | {key: rate}) for rate in rates}
            rates = sorted(rates, key=losses.__getitem__)
        return training | {key: rates[0]}

    def on_seeds(steps: int, training: dict[str, Any]) -> list[float]:
        return [measure_final_loss(root, steps, seed=seed, **training) for seed in args.seeds]

    adamw = sweep("adamw_loss_by_rate", "learning_rate", args.adamw_rates, args.steps)
    muon = sweep("muon_loss_by_rate", "muon_learning_rate", args.muon_rates, first, optim="muon", **adamw)
    muon = sweep("muon_loss_by_other_rate", "learning_rate", args.other_rates, first, **muon)
    adamw_losses, by_steps = on_seeds(args.steps, adamw), {first: on_seeds(first, muon)}

    def meets_goal(steps: int) -> bool:
        return mean(by_steps[steps]) <= mean(adamw_losses)

    # Go shorter until Muon misses the goal, or longer until it meets it.
    for share in SHORTER_SHARES if meets_goal(first) else LONGER_SHARES:
        steps = max(1, round(share * args.steps))
        by_steps[steps] = on_seeds(steps, muon)
        if meets_goal(steps) != meets_goal(first):
            break
    needed = min(filter(meets_goal, by_steps), default=None)
    return found | {
        "settings": {"adamw": adamw, "muon": muon},
        "adamw_losses": adamw_losses,
        "muon_losses_by_steps": by_steps,
        "muon_steps_needed": needed,
        "ratio": needed and round(needed / args.steps, 2),
    }


@script(build_parser, extra="tests")
def main(args: Args) -> None:
    with tempfile.TemporaryDirectory() as folder:
        prepare(args.input, Path(folder))
        print(json.dumps(compare(Path(folder), args), indent=2))


if __name__ == "__main__":
    main()
