"""Compare the trainer's speed and peak memory with those of transformers' Trainer.

    python tools/benchmarks/trainer.py

Both train a 4-layer Llama of width 256 and vocabulary 32,000 on the CPU, on 4 packed rows of 512 tokens a
step, with fused AdamW and clipping. They take turns, each in a process of its own.
"""

import json
import runpy
import statistics
import tempfile
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.tools.benchmarks.measure import describe_machine, measure_peak_memory

MODEL = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 688,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "vocab_size": 32_000,
}
ROWS, SEQ_LEN, UNTIMED_STEPS = 4, 512, 3


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    parser.add_argument("--steps", type=flags.at_least(1), default=15, help="timed steps in each turn")
    parser.add_argument("--turns", type=flags.at_least(1), default=3, help="turns for each trainer")
    parser.add_argument("--peer", type=Path, metavar="FOLDER", help="used by the benchmark to start Trainer")
    return parser


def prepare(folder: Path, steps: int) -> None:
    import numpy as np

    from llm_foundry.data.tokenization.stores.exporting import export
    from llm_foundry.data.tokenization.stores.packing import PackOptions, pack
    from llm_foundry.tools.benchmarks.token_stores import write_store

    random = np.random.default_rng(0)
    lengths = random.integers(20, SEQ_LEN, 3 * ROWS * steps)
    documents = [(random.zipf(1.2, length) % 32_000).tolist() for length in lengths]
    store = write_store(folder / "tokens", [documents], 32_000)
    # Full rows, so that the peer needs no padding either.
    pack([str(store)], flags.OutputOptions(folder / "packed"), PackOptions(SEQ_LEN, "concat"))
    export([str(folder / "packed")], flags.OutputOptions(folder / "rows.jsonl"))
    training = {"per_device_train_batch_size": ROWS, "max_steps": steps, "logging_steps": 1, "use_cpu": True}
    (folder / "config.json").write_text(json.dumps({"model": MODEL, "training": training}))


def run_ours(folder: Path, turn: int) -> tuple[list[float], float]:

    output = folder / f"model-{turn}"
    command = [ROOT / "distributed/train.py", "--config", folder / "config.json", "--datasets", folder / "packed"]
    memory = measure_peak_memory([*command, "--checkpoint", folder / f"checkpoints-{turn}", "--output", output])
    return [json.loads(line)["step_seconds"] for line in (output / "metrics.jsonl").read_text().splitlines()], memory


def run_peer(folder: Path, turn: int) -> tuple[list[float], float]:

    memory = measure_peak_memory([__file__, "--peer", folder])
    return json.loads((folder / "peer.json").read_text()), memory


def train_with_trainer(folder: Path) -> None:
    from transformers import AutoConfig

    from llm_foundry.tools.benchmarks.peer_trainer import time_steps

    rows = map(json.loads, (folder / "rows.jsonl").read_text().splitlines())
    training = json.loads((folder / "config.json").read_text())["training"]
    full_rows = [row for row in rows if len(row["input_ids"]) == SEQ_LEN]
    (folder / "peer.json").write_text(json.dumps(time_steps(AutoConfig.for_model(**MODEL), full_rows, training)))


@script(build_parser, extra="tests")
def main(args: Args) -> None:
    if args.peer:
        train_with_trainer(args.peer)
        return

    seconds: dict[str, list[float]] = {"ours": [], "trainer": []}
    memory: dict[str, list[float]] = {"ours": [], "trainer": []}
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder), UNTIMED_STEPS + args.steps)
        for turn in range(args.turns):
            for name, run in (("ours", run_ours), ("trainer", run_peer)):
                times, peak = run(Path(folder), turn)
                seconds[name] += times[UNTIMED_STEPS:]
                memory[name].append(peak)
    speed = {name: round(ROWS * SEQ_LEN / statistics.median(times)) for name, times in seconds.items()}
    peaks = {name: round(statistics.median(values)) for name, values in memory.items()}
    report: dict[str, object] = {"machine": describe_machine(), "tokens_per_second": speed, "peak_mebibytes": peaks}
    report["speed_ratio"] = round(speed["ours"] / speed["trainer"], 2)
    report["memory_ratio"] = round(peaks["ours"] / peaks["trainer"], 2)
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
