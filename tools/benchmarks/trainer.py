"""Compare the trainer's speed and peak memory with those of transformers' Trainer, torchtitan and OLMo-core.

    python tools/benchmarks/trainer.py --torchtitan-python titan/bin/python --olmo-core-python olmo/bin/python

Each trains a 4-layer Llama of width 256 and vocabulary 32,000 on the CPU, in float32, on 4 packed rows of 512 tokens
a step, with fused AdamW and clipping. They take turns, each in a process of its own. On a busy machine, set
OMP_NUM_THREADS=1 and read the figures per CPU second.

On a CPU, torchtitan and OLMo-core attend across the documents of a row, which is more work. With --whole-rows all do
the same. Each of the two runs only if it is given an environment, which is best made with our version of torch
(torchtitan 0.4 needs torch 2.15):

    python -m venv titan && titan/bin/pip install torch==2.13.0 triton torchtitan==0.3.0
    python -m venv olmo && olmo/bin/pip install torch==2.13.0 ai2-olmo-core==3.0.0
"""

import json
import runpy
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.tools.benchmarks.measure import describe_machine
from llm_foundry.tools.benchmarks.peers.launching import add_python_flags, get_pythons, run_trainer

MODEL = {
    "hidden_size": 256,
    "intermediate_size": 688,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": 32_000,
    "tie_word_embeddings": False,
}
ROWS, SEQ_LEN, UNTIMED_STEPS = 4, 512, 2


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    parser.add_argument("--steps", type=flags.at_least(1), default=8, help="timed steps in each turn")
    parser.add_argument("--turns", type=flags.at_least(1), default=2, help="turns for each trainer")
    parser.add_argument("--compile", action="store_true", help="turn on torch.compile in each; needs a C++ compiler")
    parser.add_argument("--whole-rows", action="store_true", help="make each row one document")
    add_python_flags(parser)
    return parser


def prepare(folder: Path, steps: int, compiled: bool, whole_rows: bool) -> None:
    """Write the rows as a token store for our trainer, and as a workload for all."""
    import numpy as np
    import torch

    from llm_foundry.data.tokenization.stores.exporting import export
    from llm_foundry.data.tokenization.stores.packing import PackOptions, pack
    from llm_foundry.tools.benchmarks.peers.workload import PeerWorkload
    from llm_foundry.tools.benchmarks.token_stores import write_store

    random = np.random.default_rng(0)
    lengths = random.integers(SEQ_LEN if whole_rows else 20, SEQ_LEN + whole_rows, 3 * ROWS * steps)
    documents = [(random.zipf(1.2, length) % 32_000).tolist() for length in lengths]
    store = write_store(folder / "tokens", [documents], 32_000)
    # Full rows, so that the peers need no padding either.
    pack([str(store)], flags.OutputOptions(folder / "packed"), PackOptions(SEQ_LEN, "concat"))
    export([str(folder / "packed")], flags.OutputOptions(folder / "rows.jsonl"))
    rows = map(json.loads, (folder / "rows.jsonl").read_text().splitlines())
    full = [row for row in rows if len(row["input_ids"]) == SEQ_LEN][: ROWS * steps]
    columns = {key: torch.tensor([row[key] for row in full]) for key in ("input_ids", "position_ids", "labels")}
    PeerWorkload(MODEL, columns, ROWS, accumulation=1, on_gpu=False, compiled=compiled).save(folder)


def summarize(turns: list[dict[str, Any]]) -> dict[str, float]:
    def get_rate(key: str) -> int:
        seconds = [each for turn in turns for each in turn[key][UNTIMED_STEPS - 1 :]]  # the first has no time
        return round(ROWS * SEQ_LEN / float(statistics.median(seconds)))

    return {
        "tokens_per_second": get_rate("seconds"),
        "tokens_per_cpu_second": get_rate("cpu_seconds"),
        "peak_mebibytes": round(statistics.median(turn["peak_mebibytes"] for turn in turns)),
        "last_loss": round(turns[-1]["last_loss"], 2),
    }


@script(build_parser, extra="tests")
def main(args: Args) -> None:
    from transformers import LlamaConfig

    from llm_foundry.shared.models.meta_model import build_empty_model

    parameters = build_empty_model(LlamaConfig(**MODEL)).num_parameters()
    pythons = dict.fromkeys(("ours", "Trainer"), sys.executable) | get_pythons(args)
    turns: dict[str, list[dict[str, Any]]] = {name: [] for name in pythons}
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder), UNTIMED_STEPS + args.steps, args.compile, args.whole_rows)
        for _ in range(args.turns):
            for name, python in pythons.items():
                turns[name].append(run_trainer(name, Path(folder), parameters, python))
    figures = {name: summarize(own) for name, own in turns.items()}
    ratios = {
        name: {key: round(figures["ours"][key] / value, 2) for key, value in own.items() if key != "last_loss"}
        for name, own in figures.items()
        if name != "ours"
    }
    print(
        json.dumps({"machine": describe_machine(), "parameters": parameters, **figures, "ours_over": ratios}, indent=2)
    )


if __name__ == "__main__":
    main()
