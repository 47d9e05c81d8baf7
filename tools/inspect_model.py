"""Count a model's parameters, compare it with its tokenizer, and suggest a learning rate. It reads no weights.

python tools/inspect_model.py --model OWNER/NAME
python tools/inspect_model.py --config distributed/configs/qwen3-moe-30b.toml --tokens 150b --seq-len 4096

Of a model that also takes images, only the language model counts. The learning rate and batch follow DeepSeek LLM's
fit (docs/scaling.md). distributed/plan.py adds memory and GPU hours.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.distributed.run_config import SECTIONS, read_sections
from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.units import parse_token_count


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__, sections=SECTIONS)
    add = parser.add_argument
    add("--model", help="instead of --config: a folder, a checkpoint, a config.json, or a name on the Hub")
    add("--set", nargs="+", action="extend", metavar="model.KEY=VALUE", help="override keys of the model")
    add("--tokenizer", help="to compare with the embedding; else the model's own")
    what = "to train on, such as 20b; gives a learning rate and batch"
    add("--tokens", type=parse_token_count, metavar="N", help=what)
    add("--seq-len", type=flags.at_least(2), metavar="N", help="tokens in a row; else the model's most, up to 4,096")
    add("--json", action="store_true", help="print the figures as JSON")
    flags.add_download_flag(add)
    return parser


@script(build_parser, extra="distributed", own_download=True)
def main(args: Args) -> None:
    if args.model:
        args.sections["model"] = {"config_file" if Path(args.model).is_file() else "name_or_path": args.model}
    elif not (args.config or args.set):
        build_parser().error("Give --model, or a run's --config")
    model, _, _ = read_sections(args)
    from llm_foundry.tools.surgery.inspection import InspectOptions, download_without_weights, print_report

    (download_without_weights if args.download_only else print_report)(model, args.options(InspectOptions))


if __name__ == "__main__":
    main()
