"""Print how configs scale by plan.py's formulas, with their bytes and memory checked in a simulated world.

    python tools/benchmarks/scaling.py --configs distributed/configs/qwen3-8b.toml --ranks 256

Each config gets the layout that train.py would choose. The real trainer then takes one step as rank 0, on fake tensors.
It needs no GPU, and cannot simulate DDP.
"""

import json
import runpy
from pathlib import Path
from typing import Any

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.install import ROOT

_NAMES = ("llama-1b", "mixtral-3b", "phi3-3b", "qwen3-8b", "qwen3-moe-30b")
CONFIGS = [ROOT / f"distributed/configs/{name}.toml" for name in _NAMES]
COLUMNS = ["Config", "GPUs a node", "Passes x rows", "Layout", "Scaling", "With no overlap", "Less recomputation"]
COLUMNS += ["GB sent (formula's error)", "GiB (estimate's error)"]


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add, count = parser.add_argument, flags.at_least(1)
    add("--configs", type=Path, nargs="+", metavar="FILE", help="else the shipped ones of 1B parameters or more")
    add("--set", nargs="+", default=[], metavar="SECTION.KEY=VALUE", help="override their keys")
    add("--ranks", type=count, default=64, metavar="N", help="the world's size")
    add("--seq-len", type=flags.at_least(2), default=4096, metavar="N", help="tokens in a row")
    add("--card", default="H100", metavar="NAME", help="such as A100")
    add("--gpus", type=count, nargs="+", default=[4, 8], metavar="N", help="on each node; a row for each number")
    add("--network-gbits", type=count, default=800, metavar="N", help="a node's link to the others")
    add("--mfu", type=flags.share, default=0.5, metavar="SHARE", help="one GPU's; a higher one hides less traffic")
    add("--json", action="store_true", help="print a line of JSON in place of each row")
    return parser


def format_row(found: dict[str, Any]) -> str:
    counted, formula = (sum(found["bytes"][side].values()) for side in ("counted", "formula"))
    tracked, estimated = found["memory"]["tracked"], found["memory"]["estimated"]
    cells = [found["config"], found["per_node"], f"{found['accumulation']} x {found['rows']}", found["layout"]]
    cells += [f"{share:.1%}" for share in found["scaling"].values()]
    cells += [f"{counted / 1e9:.1f} ({formula / counted - 1:+.1%})" if counted else "0"]
    cells += [f"{tracked / 2**30:.1f} ({estimated / tracked - 1:+.0%})" + ", too much" * (not found["memory"]["fits"])]
    return f"| {' | '.join(map(str, cells))} |"


@script(build_parser, extra="distributed")
def main(args: Args) -> None:
    from llm_foundry.distributed.planner.hardware import find_hardware
    from llm_foundry.tools.benchmarks.simulation import compare

    if not args.mfu:
        raise UserError("--mfu must be above 0.")
    clusters = [find_hardware("generic", None, args.card, gpus, None, args.network_gbits) for gpus in args.gpus]
    if not args.json:
        print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for path in args.configs or CONFIGS:
        for found in compare(path, args.set, args.ranks, args.seq_len, clusters, args.mfu):
            print(json.dumps(found) if args.json else format_row(found), flush=True)


if __name__ == "__main__":
    main()
