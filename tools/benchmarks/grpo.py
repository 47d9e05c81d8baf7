"""Measure what GRPO teaches a small model, against controls that learning the format alone would match.

    python tools/benchmarks/grpo.py

The model is pretrained on the task's questions, then fine-tuned on them with their answers shuffled. So it knows
what a reply looks like, and has never seen which one is right. Pass rates are greedy, on the gym's test split.

The control's rewards are shuffled within each batch. It drifts, and can fall below chance, so the constant reply is the
harder control. From initial weights of standard deviation 0.02 and a longer warm-up, 200 steps stayed at chance. A run
takes three to four minutes of one core.
"""

import json
import random
import runpy
import tempfile
import time
from pathlib import Path
from typing import Any

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.tools.benchmarks.measure import read_rows, run_script, to_overrides

MAX_NEW_TOKENS = 4
MODEL = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,  # from 0.02, a model this narrow ignores its input after the warm-up
    "tie_word_embeddings": True,
}
GRPO = {
    "per_device_train_batch_size": 128,
    "learning_rate": 1e-3,
    "warmup_steps": 10,
    "max_completion_length": MAX_NEW_TOKENS,
    "logging_steps": 25,
}


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add = parser.add_argument
    add("--task", default="last_digit", help="of the gym, at difficulty 1")
    add("--language", default="en")
    add("--steps", type=flags.at_least(1), default=300, help="of GRPO, and of its control")
    add("--warm-up", type=flags.at_least(1), default=100, metavar="STEPS", help="of pretraining, and of SFT")
    add("--count", type=flags.at_least(16), default=3000, help="rows to train on; a quarter as many are drawn to test")
    add("--set", nargs="+", default=[], metavar="SECTION.KEY=VALUE", help="for grpo.py")
    flags.add_seed_flag(parser, "the rows, the model and its training")
    return parser


def shuffle_rewards(completions: list[Any], prompts: list[Any], **columns: list[Any]) -> list[float]:
    """The control's reward: the gym's, each given to some other completion of the batch."""
    from llm_foundry.alignment.gym.scoring import score

    rewards = []
    for n, ((prompt,), (reply,)) in enumerate(zip(prompts, completions, strict=True)):
        row = {key: values[n] for key, values in columns.items()} | {"prompt": prompt["content"]}
        rewards.append(score(row, reply["content"]).reward)
    random.shuffle(rewards)  # the trainer seeds it
    return rewards


def generate_tasks(root: Path, task: str, language: str, count: int, seed: int) -> tuple[list[Any], list[Any]]:
    """Write the folders `train` and `test`. Returns the former's rows, and the latter's distinct ones."""
    rows = {}
    for split, size in (("train", count), ("test", count // 4)):
        settings = {"task": task, "language": language, "difficulty": 1, "seed": seed}
        run_script("alignment/gym/generate", **settings, split=split, count=size, output=root / split)
        rows[split] = read_rows(*sorted((root / split / "data").iterdir()))
    return rows["train"], list({row["prompt"]: row for row in rows["test"]}.values())


def train_warm_model(root: Path, rows: list[dict[str, Any]], steps: int, seed: int) -> Path:
    answers = random.Random(seed).sample([row["solution"] for row in rows], len(rows))
    texts, chats, tok = root / "texts.jsonl", root / "chats.jsonl", root / "tok"
    texts.write_text("".join(json.dumps({"text": row["prompt"]}) + "\n" for row in rows))
    turns = ({"prompt": row["prompt"], "completion": answer} for row, answer in zip(rows, answers, strict=True))
    chats.write_text("".join(json.dumps(turn) + "\n" for turn in turns))
    run_script("tokenizer/train_bpe", input=texts, allow_smaller=True, output=tok, vocab_size=400)
    run_script("data/tokenization/encode", input=texts, output=root / "tokens", tokenizer=tok, workers=1)
    run_script("data/tokenization/pack", input=root / "tokens", output=root / "rows", seq_len=64)
    training = to_overrides("training", max_steps=steps, learning_rate=1e-3, logging_steps=50, use_cpu=True, seed=seed)
    places = {"tokenizer": tok, "datasets": root / "rows", "checkpoint": root / "checkpoints", "output": root / "base"}
    run_script("distributed/train", **places, set=training + to_overrides("model", **MODEL))
    batch = to_overrides("training", per_device_train_batch_size=32)
    run_script("alignment/sft", model=root / "base", input=chats, output=root / "warm", set=training + batch)
    return root / "warm"


def get_pass_rate(rows: list[dict[str, Any]], replies: list[str]) -> float:
    from llm_foundry.alignment.gym.scoring import score

    passed = sum(score(row, reply).reward == 1 for row, reply in zip(rows, replies, strict=True))
    return round(100 * passed / len(rows), 1)


def generate_replies(folder: Path, rows: list[dict[str, Any]]) -> list[str]:
    """Ask as a user would, with transformers alone."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained(folder).generate(**batch, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
    return list(tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True))


@script(build_parser, extra="tests")
def main(args: Args) -> None:
    started = time.process_time()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        train, test = generate_tasks(root, args.task, args.language, args.count, args.seed)
        warm = train_warm_model(root, train, args.warm_up, args.seed)
        constant = max(get_pass_rate(test, [reply] * len(test)) for reply in {row["solution"] for row in test})
        rates = {"before": get_pass_rate(test, generate_replies(warm, test)), "best_constant_reply": constant}
        for label, reward in (("grpo", "gym"), ("shuffled_rewards", f"{__file__}:shuffle_rewards")):
            settings = to_overrides("training", **GRPO, max_steps=args.steps, use_cpu=True, seed=args.seed) + args.set
            places = {"model": warm, "input": root / "train", "output": root / label}
            run_script("alignment/grpo", **places, reward=reward, set=settings)
            rates[label] = get_pass_rate(test, generate_replies(root / label, test))
    trained = {row["prompt"] for row in train}
    found: dict[str, Any] = {"test_prompts": len(test)}
    found["also_in_training"] = sum(row["prompt"] in trained for row in test)
    found |= {"pass_rates": rates, "gain": round(rates["grpo"] - rates["before"], 1)}
    print(json.dumps(found | {"cpu_seconds": round(time.process_time() - started)}, indent=2))


if __name__ == "__main__":
    main()
