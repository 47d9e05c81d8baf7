"""Run SFT, DPO and a reward model on real conversations, from a small model that is pretrained here.

    python tools/benchmarks/post_training.py --text english.jsonl.gz --chats sft.jsonl.gz --pairs preference.jsonl.gz

All three hold out the same prompts. A figure on training data is the mean over the last epoch.

The model is pretrained for 100 steps. SFT and DPO run for two epochs, and the reward model for six. Records are cut at
512 tokens, and rejected if that leaves no answer. Held-out figures are means over examples.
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
from llm_foundry.shared.utils.files import read_json
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.tools.benchmarks.measure import read_rows, run_script, to_overrides

MAX_NEW_TOKENS = 400
SAMPLED_PROMPTS = 20


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add = parser.add_argument
    add("--text", nargs="+", required=True, help="to pretrain on")
    add("--chats", required=True, help="conversations with `messages`")
    add("--pairs", required=True, help="preference pairs")
    add("--steps", type=flags.at_least(1), default=100, help="of pretraining")
    add("--epochs", type=flags.at_least(1), default=2, help="of SFT and DPO; the reward model has three times as many")
    return parser


def pretrain(text: list[str], root: Path, steps: int) -> Path:
    run_script("tokenizer/train_bpe", input=text, output=root / "tok", vocab_size=2048, allow_smaller=True)
    run_script("data/tokenization/encode", input=text, output=root / "tokens", tokenizer=root / "tok", workers=1)
    run_script("data/tokenization/pack", input=root / "tokens", output=root / "rows", seq_len=128)
    settings = to_overrides("training", max_steps=steps, warmup_steps=steps // 10)
    settings += to_overrides("model", max_position_embeddings=1024)
    places = {"tokenizer": root / "tok", "datasets": root / "rows"}
    places |= {"checkpoint": root / "checkpoints", "output": root / "base"}
    run_script("distributed/train", config=ROOT / "distributed/configs/tiny.toml", **places, set=settings)
    return root / "base"


def fine_tune(
    method: str, model: Path, records: str, epochs: int, rate: float, shown: dict[str, str]
) -> dict[str, Any]:

    output = model.with_name(method)
    settings = to_overrides("training", num_train_epochs=epochs, learning_rate=rate, per_device_train_batch_size=4)
    settings += to_overrides("training", max_length=512, logging_steps=1)
    splitting = {"holdout": 0.2, "max_rejected": 0.5, "overlong": "truncate"}
    run_script(f"alignment/{method}", model=model, input=records, output=output, set=settings, **splitting)
    before, *steps = read_metrics(output / METRICS)
    last_epoch, found = [line for line in steps if line["epoch"] > epochs - 1], {}
    for name, key in shown.items():
        found[name] = {
            "training": round(sum(line[key] for line in last_epoch) / len(last_epoch), 3),
            "held_out_before": round(before[f"eval_{key}"], 3),
            "held_out_after": round(steps[-1][f"eval_{key}"], 3),
        }
    return {"counts": read_json(output / "manifest.json")["counts"]} | found


def count_eos_stops(folder: Path, chats: list[dict[str, Any]]) -> str:
    """Ask as a user would, with transformers alone. A model this small loops when it is greedy, so it samples."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

    set_seed(0)
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    ends = []
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat["messages"][:1], add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=MAX_NEW_TOKENS, do_sample=True, top_k=0)
        ends.append(tokenizer.decode(ids[0, -1:]))
    return f"{ends.count('<|im_end|>')} of {len(ends)}"


@script(build_parser, extra="tests")
def main(args: Args) -> None:
    with tempfile.TemporaryDirectory() as name:
        base = pretrain(args.text, root := Path(name), args.steps)
        found = {"sft": fine_tune("sft", base, args.chats, args.epochs, 2e-3, {"loss": "loss"})}
        asked = list({row["messages"][0]["content"]: row for row in read_rows(root / "sft/holdout.jsonl.gz")}.values())
        found["stops"] = {model: count_eos_stops(root / model, asked[:SAMPLED_PROMPTS]) for model in ("base", "sft")}
        shown = {"margin": "rewards/margins", "accuracy": "rewards/accuracies"}
        found["dpo"] = fine_tune("dpo", root / "sft", args.pairs, args.epochs, 1e-4, shown)
        found["reward"] = fine_tune("reward", root / "sft", args.pairs, 3 * args.epochs, 1e-3, {"accuracy": "accuracy"})
    print(json.dumps(found, indent=2))


if __name__ == "__main__":
    main()
