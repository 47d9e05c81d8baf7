"""Count a step's collectives and memory in a simulated world, beside plan.py's formulas.

    python tools/benchmarks/scaling.py --configs distributed/configs/qwen3-8b.toml --ranks 256

The real trainer takes one step as rank 0, on fake tensors. It needs no GPU, and the config's strategy must be fsdp.
"""

import json
import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.install import ROOT

_NAMES = ("llama-1b", "qwen3-8b", "mixtral-3b", "qwen3-moe-30b")
CONFIGS = [ROOT / f"distributed/configs/{name}.toml" for name in _NAMES]


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    parser.add_argument("--configs", type=Path, nargs="+", metavar="FILE", help="else two dense and two MoE models")
    parser.add_argument("--set", nargs="+", default=[], metavar="SECTION.KEY=VALUE", help="override their keys")
    parser.add_argument("--ranks", type=flags.at_least(1), default=256, metavar="N", help="the world's size")
    parser.add_argument("--seq-len", type=flags.at_least(2), default=4096, metavar="N", help="tokens in a row")
    return parser


@script(build_parser, extra="distributed")
def main(args: Args) -> None:
    from llm_foundry.tools.benchmarks.simulation import compare

    for path in args.configs or CONFIGS:
        print(json.dumps({"config": path.stem} | compare(path, args.set, args.ranks, args.seq_len)), flush=True)


if __name__ == "__main__":
    main()
