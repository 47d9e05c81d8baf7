"""Measure how full generate.py keeps a server that sometimes fails, beside datatrove's stock runner, and its memory.

    python tools/benchmarks/synthetic.py

The server is a stand-in on loopback. Its capacity counts from the first request to the last reply.
"""

import gzip
import json
import runpy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.errors import FoundryError
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.tools.benchmarks.measure import describe_machine, measure_peak_memory

_STOCK = """
import sys
from contextlib import suppress
from datatrove.pipeline.inference.run_inference import InferenceConfig, InferenceError, InferenceRunner
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter

async def answer(document, generate):
    while True:  # the runner would end at a request that has failed three times
        with suppress(InferenceError):
            return await generate({"messages": [{"role": "user", "content": document.text}], "max_tokens": 4096})

given, output, url = sys.argv[1:]
config = InferenceConfig("endpoint", "model", endpoint_url=url, api_key="none")
writer = JsonlWriter(output + "/data", output_filename="${rank}_${chunk_index}.jsonl.gz")
InferenceRunner(answer, config, writer, checkpoints_local_dir=output + "/checkpoints").run(JsonlReader(given).run())
"""


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add, count = parser.add_argument, flags.at_least(1)
    add("--rows", type=count, default=10_000, help="of 2,000 characters; ours also runs on ten times as many")
    add("--slots", type=count, default=128, help="requests that the server works on at once")
    add("--latency", type=float, default=0.25, metavar="SECONDS", help="for each reply")
    add("--failing-every", type=flags.at_least(2), default=25, metavar="N", help="one request in N gets HTTP 500")
    return parser


def build_our_command(given: Path, output: Path, url: str) -> list[object]:
    return [ROOT / "synthetic/generate.py", "--input", given, "--output", output, "--model", "model", "--endpoint", url]


def build_stock_command(given: Path, output: Path, url: str) -> list[object]:
    return ["-c", _STOCK, given, output, url]


def measure(command: Callable[[Path, Path, str], list[object]], rows: int, server: Any) -> dict[str, float]:

    with tempfile.TemporaryDirectory() as folder, server.running() as (url, seen):
        (given := Path(folder, "in")).mkdir()
        with (given / "rows.jsonl").open("w") as file:
            file.writelines(json.dumps({"id": str(row), "text": f"{row:09d} " * 200}) + "\n" for row in range(rows))
        started = time.perf_counter()
        memory = measure_peak_memory(command(given, Path(folder, "out"), url))
        seconds = time.perf_counter() - started
        written = 0
        for path in Path(folder, "out/data").iterdir():
            with gzip.open(path) as lines:
                written += sum(1 for _ in lines)
    if written != rows:
        raise FoundryError(f"{command.__name__} wrote {written:,} of {rows:,} rows.")
    # The time that a server with every slot always taken needs for the rows and their share of failures.
    least = rows / (1 - 1 / server.failing_every) * server.latency / server.slots
    return {
        "rows": rows,
        "requests": seen["requests"],
        "capacity_used": round(least / seen["seconds"], 3),
        "capacity_used_with_start_and_end": round(least / seconds, 3),
        "peak_mebibytes": round(memory),
    }


@script(build_parser, extra="tests")
def main(args: Args) -> None:
    from llm_foundry.tools.benchmarks.slot_server import SlotServer

    server = SlotServer(args.slots, args.latency, args.failing_every)
    small, large = (measure(build_our_command, rows, server) for rows in (args.rows, 10 * args.rows))
    peer = measure(build_stock_command, args.rows, server)
    report = {"machine": describe_machine(), "ours": small, "ours_at_ten_times": large, "datatrove": peer}
    ratios = {"speed_ratio": round(small["capacity_used"] / peer["capacity_used"], 2)}
    ratios["memory_growth"] = round(large["peak_mebibytes"] / small["peak_mebibytes"], 2)
    print(json.dumps(report | ratios, indent=2))


if __name__ == "__main__":
    main()
