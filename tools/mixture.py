"""Weigh packed data sets under a cap on their epochs, for train.py --sources. An experiment's [mixture] runs this.

python tools/mixture.py --input packed/web packed/books --output weights --tokens 20b --max-epochs 4
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.units import parse_token_count


def target(text: str) -> tuple[str, float]:
    name, equals, share = text.rpartition("=")
    return (name, flags.positive_number(share)) if equals else (text, 1.0)


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add = parser.add_argument
    add("--input", nargs="+", required=True, metavar="PACKED", help="outputs of pack.py, one for each source")
    flags.add_output_flags(parser, "folder for sources.toml")
    add("--tokens", type=parse_token_count, required=True, metavar="N", help="of the run, such as 20b")
    add("--max-epochs", type=flags.positive_number, default=4.0, metavar="N", help="of any source in that run")
    what = "as near as the cap allows; fit has the lowest loss that the proxies predict"
    add("--method", choices=["equal", "proportional", "random", "fit"], default="equal", help=what)
    flags.add_seed_flag(parser, "the weights of --method random")
    add = parser.add_argument_group("--method fit").add_argument
    add("--models", nargs="+", type=flags.local_path, metavar="DIR", help="proxies: train.py's, alike but for weights")
    add("--scores", nargs="+", type=flags.local_path, metavar="DIR", help="their outputs of evals/run.py")
    add("--targets", nargs="+", type=target, metavar="TASK[=SHARE]", help="else all tasks with bits per byte, equally")
    flags.add_task_flags(parser, one_task=True)
    return parser


def check(args: Args) -> list[str]:
    if args.method == "fit" and not (args.models and args.scores):
        raise UserError("--method fit needs --models and --scores.")
    if args.method != "fit" and (args.models or args.scores or args.targets):
        raise UserError("--models, --scores and --targets need --method fit.")
    return []


@script(build_parser, extra="data,evals", check=check, prepare=check)
def main(args: Args) -> None:
    from llm_foundry.tools.mixtures.stage import WeighingOptions, weigh_sources

    weigh_sources(args.input, args.output_options, args.options(WeighingOptions))


if __name__ == "__main__":
    main()
