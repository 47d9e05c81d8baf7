"""Measure how long a save holds up the loop, and what resuming deep into a very large run costs.

    python tools/benchmarks/checkpoints.py

Both run distributed/train.py on FSDP ranks on the CPU. The large run's tokens are sparse files.
"""

import json
import re
import runpy
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.files import read_json, write_json
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.tools.benchmarks.measure import describe_machine, get_torchrun_args, measure_peak_memory

SEQ_LEN, DOCUMENT_TOKENS, SHARD_DOCUMENTS = 4096, 1000, 100_000


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    parser.add_argument("--ranks", type=flags.at_least(1), default=4, help="processes")
    parser.add_argument("--shards", type=flags.at_least(1), default=1000, help="of 100 million tokens each")
    parser.add_argument("--layers", type=flags.at_least(1), default=12, help="of the saved model, 4.2M parameters each")
    return parser


def train(folder: Path, ranks: int, model: dict[str, Any], training: dict[str, Any], *more: object) -> float:
    """Run the trainer, and return the peak memory of its largest rank."""
    training = training | {"per_device_train_batch_size": 1, "use_cpu": True}
    config = {"model": {"model_type": "llama"} | model, "training": training, "parallel": {"strategy": "fsdp"}}
    write_json(folder / "config.json", config)
    places = ["--config", folder / "config.json", "--checkpoint", folder / "checkpoints", "--output", folder / "model"]
    return measure_peak_memory([*get_torchrun_args(ranks), ROOT / "distributed/train.py", *places, *more])


def measure_saving(folder: Path, ranks: int, layers: int) -> dict[str, float]:
    model = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": layers, "vocab_size": 1000}
    train(folder, ranks, model, {"max_steps": 9, "save_steps": 3}, "--dummy-data", 16)
    logged = (folder / "model/logs/stage.log").read_text()
    saves = re.findall(r"in ([\d.]+) s, of which the loop waited ([\d.]+) s", logged)
    whole, waited = (statistics.median(map(float, seconds)) for seconds in zip(*saves, strict=True))
    size = sum(read_json(folder / "checkpoints/step-00000009/trainer.json")["files"].values())
    return {"checkpoint_mebibytes": round(size / 2**20), "seconds_to_save": whole, "seconds_blocked": waited}


def measure_resuming(folder: Path, ranks: int, shards: int) -> dict[str, float]:
    from llm_foundry.data.tokenization.stores.packing import PackOptions, pack
    from llm_foundry.distributed.checkpointing.loader import get_step_folder
    from llm_foundry.shared.models.checkpoints import RECORD, write_record
    from llm_foundry.tools.benchmarks.token_stores import write_sparse_store

    store = write_sparse_store(folder / "tokens", shards, SHARD_DOCUMENTS, DOCUMENT_TOKENS, 100)
    pack([str(store)], flags.OutputOptions(folder / "packed"), PackOptions(SEQ_LEN, "concat"))
    counts = read_json(folder / "packed/manifest.json")["counts"]
    model = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    model["max_position_embeddings"] = SEQ_LEN
    train(folder, ranks, model, {"max_steps": 1}, "--datasets", folder / "packed")

    # The checkpoint of step 1 stands in for that of a step near the end of the first epoch.
    step = counts["rows"] // ranks - 10
    late = get_step_folder(folder / "checkpoints", 1).rename(get_step_folder(folder / "checkpoints", step))
    record = read_json(late / RECORD)
    record["progress"]["step"] = step
    write_record(late, record)
    started = time.perf_counter()
    memory = train(folder, ranks, model, {"max_steps": step + 1}, "--datasets", folder / "packed")
    seconds = time.perf_counter() - started
    return {"tokens": counts["tokens"], "step": step, "seconds": round(seconds, 1), "peak_mebibytes": round(memory)}


@script(build_parser, extra="tests")
def main(args: Args) -> None:
    with tempfile.TemporaryDirectory() as folder:
        saving = measure_saving(Path(folder, "saving"), args.ranks, args.layers)
        resuming = measure_resuming(Path(folder, "resuming"), args.ranks, args.shards)
        report = {"machine": describe_machine(), "ranks": args.ranks, "saving": saving, "resuming": resuming}
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
