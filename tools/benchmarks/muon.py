"""Find the steps that Muon needs to reach AdamW's final validation loss.

    python tools/benchmarks/muon.py --input portuguese.jsonl.gz

Each optimizer's learning rate is swept on distributed/configs/tiny.toml. Every run has a whole schedule of
its own, since the middle of a long run, at its full rate, says little about the end of a short one.
"""

import json
import runpy
import tempfile
from pathlib import Path
from typing import Any

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.stages.metrics import METRICS, read_metrics
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.tools.benchmarks.measure import run_script, to_overrides

SHORTER_SHARES = (2 / 3, 0.6, 0.5, 0.4, 0.3)
LONGER_SHARES = (0.8, 1.0)


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add = parser.add_argument
    add("--input", nargs="+", required=True, help="text, as for any stage")
    add("--steps", type=flags.at_least(1), default=450, help="of AdamW")
    add("--adamw-rates", nargs="+", type=float, default=[1e-3, 2e-3, 4e-3, 8e-3], help="to sweep")
    add("--muon-rates", nargs="+", type=float, default=[0.005, 0.01, 0.02, 0.04], help="to sweep")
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


def compare(root: Path, steps: int, adamw_rates: list[float], muon_rates: list[float]) -> dict[str, Any]:
    adamw = {rate: measure_final_loss(root, steps, learning_rate=rate) for rate in adamw_rates}
    adamw_rate = min(adamw, key=adamw.__getitem__)

    def with_muon(count: int, rate: float) -> float:
        return measure_final_loss(root, count, optim="muon", muon_learning_rate=rate, learning_rate=adamw_rate)

    first, *shorter = (max(1, round(share * steps)) for share in SHORTER_SHARES)
    muon = {rate: with_muon(first, rate) for rate in muon_rates}
    muon_rate = min(muon, key=muon.__getitem__)
    by_steps, goal = {first: muon[muon_rate]}, adamw[adamw_rate]
    # Go shorter until Muon misses the goal, or longer until it meets it.
    met = by_steps[first] <= goal
    for count in shorter if met else (round(share * steps) for share in LONGER_SHARES):
        by_steps[count] = with_muon(count, muon_rate)
        if (by_steps[count] <= goal) != met:
            break
    needed = min((count for count, loss in by_steps.items() if loss <= goal), default=None)
    return {
        "adamw_steps": steps,
        "adamw_loss_by_rate": adamw,
        f"muon_loss_by_rate_at_{first}_steps": muon,
        "muon_loss_by_steps": by_steps,
        "muon_steps_needed": needed,
        "ratio": needed and round(needed / steps, 2),
    }


@script(build_parser, extra="tests")
def main(args: Args) -> None:
    with tempfile.TemporaryDirectory() as folder:
        prepare(args.input, Path(folder))
        print(json.dumps(compare(Path(folder), args.steps, args.adamw_rates, args.muon_rates), indent=2))


if __name__ == "__main__":
    main()
