"""Bits per byte after a tokenizer transplant: against random new rows, and after the continued-pretraining recipe.

    python tools/benchmarks/transplant.py --model distilbert/distilgpt2 --input portuguese.jsonl.gz --output measured

The input's end is held out. With --recipient, the trained model then serves as the donor for that second model.

The tokenizer is a byte-level BPE that is trained on the rest. On 1.1 MB of text, all this takes nine CPU minutes.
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
from llm_foundry.tools.benchmarks.measure import run_script, to_overrides
from llm_foundry.tools.pipeline.scripts import Script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add, count = parser.add_argument, flags.at_least(1)
    add("--model", required=True, help="a small trained model")
    add("--input", required=True, help="text in the new language")
    add("--output", type=flags.local_path, required=True, help="folder for the models and their scores")
    add("--recipient", metavar="MODEL", help="on which to compare matching pursuit with the mean of the pieces")
    add("--held-out-percent", type=count, default=2, metavar="N", help="of the input's documents")
    add("--vocab-size", type=count, default=8192, metavar="N", help="of the new tokenizer")
    add("--steps", type=count, default=60, metavar="N", help="each of 8 rows")
    add("--seq-len", type=count, default=128, metavar="N", help="tokens in a row")
    return parser


def randomize_new_rows(original: str, transplanted: Path, target: Path, fitted: bool) -> int:
    """Copy the model with its new rows drawn at random, and return how many rows it shares bit for bit.

    Fitted rows have the mean and spread of the old ones in each dimension. The others are as in a new model.
    """
    import torch

    from llm_foundry.merge.vocab_transfer.matching import match_text
    from llm_foundry.shared.models.loading import SourceModel
    from llm_foundry.shared.models.token_bytes import ByteVocabulary
    from llm_foundry.shared.models.weights import write_weights

    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(transplanted, target, ignore=shutil.ignore_patterns("model*", "manifest.json", ".foundry", "logs"))
    old, new = SourceModel.open(original), SourceModel.open(str(transplanted))
    spelling = ByteVocabulary(new.tokenizer)
    shared = match_text(ByteVocabulary(old.tokenizer), spelling, old.layout.vocab_size)
    unseen, generator = sorted(spelling.bytes.keys() - shared.keys()), torch.Generator().manual_seed(0)
    before, after = old.open_weights(target / "scratch"), new.open_weights(target / "scratch")
    tensors = {name: after.read(name).clone() for name in new.layout.shapes}
    same = torch.ones(len(shared), dtype=torch.bool)
    for name in {new.layout.embedding, new.layout.head}:
        rows = before.read(name).float()
        same &= (tensors[name][list(shared)] == rows[list(shared.values())]).all(1)
        noise = torch.randn(len(unseen), rows.shape[1], generator=generator)
        drawn = rows.mean(0) + rows.std(0) * noise if fitted else 0.02 * noise
        tensors[name][unseen] = drawn.to(tensors[name].dtype)
    write_weights(target, tensors.items())
    shutil.rmtree(target / "scratch", ignore_errors=True)
    return int(same.sum())


def measure(args: Args) -> dict[str, Any]:

    root, cut = args.output.absolute(), 100 - args.held_out_percent
    run_script("data/formatting/convert", input=f"{args.input}:{cut}-100", output=root / "held-out", workers=1)
    (held_out,) = (root / "held-out/data").iterdir()
    sizes = {"global_batch_tokens": 8 * args.seq_len, "per_device_train_batch_size": 8, "eval_max_rows": 8}
    training = to_overrides("training", **sizes)
    training += to_overrides("training", learning_rate=3e-4, warmup_steps=args.steps // 10)
    variables = {"model": args.model, "input": f"{args.input}:0-{cut}", "benchmarks": held_out, "held_out": 0.02}
    variables |= {"vocab_size": args.vocab_size, "steps": args.steps, "seq_len": args.seq_len}
    assignments = [f"{name}={value}" for name, value in variables.items()] + [f"set={each}" for each in training]
    recipe = ROOT / "tools/recipes/continued-pretraining.toml"
    Script("tools/run.py").run(recipe, "--output", root, "--set", *assignments)

    models = {"random": root / "random", "random_fitted": root / "random_fitted"}
    for name, folder in models.items():
        kept = randomize_new_rows(args.model, root / "transplanted", folder, fitted=name == "random_fitted")
    if args.recipient:
        models["recipient"] = args.recipient
        for name, flag in (("recipient_mean", "tokenizer"), ("recipient_pursuit", "donor")):
            models[name] = root / name
            source = {flag: root / "trained"}
            run_script("merge/transplant", model=args.recipient, output=root / name, overwrite=True, **source)
    labelled = [f"{name}={model}" for name, model in models.items()]
    run_script("evals/run", model=labelled, benchmarks=held_out, output=root / "other-scores", dtype="float32")
    lines = [line for name in ("scores", "other-scores") for line in (root / name / "scores.jsonl").open()]
    rows = [row for row in map(json.loads, lines) if row["metric"] == "bits_per_byte"]
    return {
        "tokens": read_json(root / "transplanted" / MANIFEST)["counts"] | {"rows_equal_to_the_originals": kept},
        "trained_on_tokens": read_json(root / "trained" / MANIFEST)["counts"]["tokens"],
        "bits_per_byte": {row["model"]: round(row["value"], 4) for row in rows},
    }


@script(build_parser, extra="tests")
def main(args: Args) -> None:
    print(json.dumps(measure(args), indent=2))


if __name__ == "__main__":
    main()
