"""Check that a tuned rate carries over to a wider model, and that plan.py's config beats the defaults on repeated text.

    python tools/benchmarks/hyperparameters.py --input portuguese.jsonl.gz --check width
    python tools/benchmarks/hyperparameters.py --input portuguese.jsonl.gz --check epochs

Both train Llamas of two layers on rows of 64 tokens, and compare the last validation loss.
"""

import json
import runpy
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean
from typing import Any

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.stages.metrics import METRICS, read_metrics
from llm_foundry.shared.utils.config import read_config
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.tools.benchmarks.measure import run_script, to_overrides

TINY = ROOT / "distributed/configs/tiny.toml"
SEQ_LEN, HEAD_SIZE, EPOCHS = 64, 16, 16


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add, count = parser.add_argument, flags.at_least(1)
    add("--input", nargs="+", required=True, help="text, as for any stage")
    add("--check", choices=["width", "epochs"], required=True, help="which of the two")
    add("--seeds", nargs="+", type=flags.at_least(0), default=[1, 2, 3], help="of the runs")
    add = parser.add_argument_group("width").add_argument
    add("--widths", nargs="+", type=flags.at_least(HEAD_SIZE), default=[32, 128], help="the first is the base width")
    add("--rates", nargs="+", type=float, default=[0.004, 0.008, 0.016, 0.032], help="to sweep")
    add("--steps", type=count, default=300, help="of 1,024 tokens")
    add("--initializer-range", type=float, default=0.1, help="at width 32, 0.1 is what the usual 0.02 is at 800")
    add = parser.add_argument_group("epochs").add_argument
    add("--width", type=flags.at_least(HEAD_SIZE), default=48, help="of the model")
    add("--percent", type=float, default=1.4, help=f"of the text, which is repeated {EPOCHS} times")
    return parser


def prepare(inputs: list[str], root: Path) -> None:
    run_script("tokenizer/train_bpe", input=inputs, output=root / "tok", vocab_size=1024, allow_smaller=True)
    run_script("data/tokenization/encode", input=inputs, output=root / "tokens", tokenizer=root / "tok")
    run_script("data/tokenization/split", input=root / "tokens", output=root / "split", validation=0.05)
    for half in ("train", "validation"):  # shuffled, so that the first rows are a sample of all
        source = root / "split" / half
        run_script("data/tokenization/pack", input=source, output=root / half, seq_len=SEQ_LEN, materialize=True)


def describe_model(width: int) -> list[str]:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // HEAD_SIZE}
    return to_overrides("model", model_type="llama", num_hidden_layers=2, tie_word_embeddings=True, **sizes)


def measure_loss(root: Path, data: str, settings: list[str], **config: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        run_script(
            "distributed/train",
            **config,
            checkpoint=f"{folder}/checkpoints",
            datasets=root / data,
            validation=root / "validation",
            output=f"{folder}/model",
            set=settings + to_overrides("training", save_steps=10**6, eval_max_rows=500, max_loss_rise=100),
        )
        return float(round(list(read_metrics(Path(folder, "model", METRICS)))[-1]["eval_loss"], 4))


def sweep_widths(root: Path, args: Args) -> dict[str, Any]:
    def sweep(width: int, **training: object) -> dict[str, Any]:
        model = [*describe_model(width), f"model.initializer_range={args.initializer_range}"]

        def train(rate: float, seed: int) -> float:
            own = to_overrides("training", max_steps=args.steps, learning_rate=rate, seed=seed, **training)
            return measure_loss(root, "train", model + own, config=TINY)

        by_seed = {rate: [train(rate, seed) for seed in args.seeds] for rate in args.rates}
        losses = {rate: round(fmean(each), 4) for rate, each in by_seed.items()}
        return {"loss_by_rate": losses, "by_seed": by_seed, "best_rate": min(losses, key=losses.__getitem__)}

    result = {f"width {width}": sweep(width, base_width=args.widths[0]) for width in args.widths}
    return result | {f"width {width} without base_width": sweep(width) for width in args.widths[1:]}


def compare_configs(root: Path, width: int, percent: float, seeds: list[int]) -> dict[str, Any]:
    """Train one model on the same tokens: as planned, with tiny.toml's settings, and with those of train.py itself."""
    model, data, planned = describe_model(width), f"train:0-{percent}", root / "planned.toml"
    request = {"datasets": root / data, "epochs": EPOCHS, "gpu_hours": 1, "card": "A100", "gpus": 1}
    with redirect_stdout(sys.stderr):
        run_script("distributed/plan", **request, set=model, output=planned)
    arms = {
        "planned": ([], {"config": planned}),
        "planned, with weight decay 0.1": (["training.weight_decay=0.1"], {"config": planned}),
        "tiny.toml": ([*model, "training.max_steps=-1", f"training.num_train_epochs={EPOCHS}"], {"config": TINY}),
        "defaults": ([*model, f"training.num_train_epochs={EPOCHS}"], {}),
    }
    losses = {
        name: [measure_loss(root, data, [*settings, f"training.seed={seed}"], **config) for seed in seeds]
        for name, (settings, config) in arms.items()
    }
    return {"planned": read_config(planned)["training"], "loss_by_seed": losses}


@script(build_parser, extra="tests")
def main(args: Args) -> None:
    with tempfile.TemporaryDirectory() as folder:
        prepare(args.input, root := Path(folder))
        if args.check == "width":
            result = sweep_widths(root, args)
        else:
            result = compare_configs(root, args.width, args.percent, args.seeds)
        print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
