"""Merge models with mergekit, add a chat vector, or average a run's last checkpoints.

python merge/combine.py --method linear --models base instruct --weights 0.1 0.9 --output merged
python merge/combine.py --method ties --base-model base --models maths chat --density 0.5 --output merged
python merge/combine.py --method chat_vector --base-model base --models adapted instruct --output chat
python merge/combine.py --checkpoint checkpoints --last 2 --output averaged
python merge/combine.py --config merge/configs/base-and-instruct.yaml --output merged
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.merge.merging.request import DTYPES, KEYS, METHODS, read_request
from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__, sections=KEYS)
    if config := parser.action("--config"):
        config.help = "a mergekit YAML, which may also have flags as keys; flags win"
    add = parser.add_argument
    add("--method", choices=METHODS, help="linear if not given; dare is dare_ties")
    add("--models", nargs="+", metavar="MODEL", help="folders, checkpoints, or OWNER/NAME[@REVISION] on the Hub")
    add("--checkpoint", type=flags.local_path, metavar="DIR", help="instead of --models: a run's checkpoints")
    add("--last", type=flags.at_least(2), metavar="N", help="how many of those, oldest first")
    add("--weights", nargs="+", type=float, metavar="W", help="one for each model, else 1/N; the chat vector's, else 1")
    add("--base-model", "--base", metavar="MODEL", help="where the models started; not for linear and slerp")
    add("--density", type=flags.share, metavar="SHARE", help="of the changes that TIES and DARE keep; 0.5 if not given")
    add("--dtype", choices=DTYPES, help="of the result; the widest of the inputs' if not given")
    add("--tokenizer-source", metavar="MODEL", help="one of the models, base or union; lets vocabularies differ")
    flags.add_seed_flag(parser, "what DARE drops")
    add("--download-only", action="store_true", help="fetch what this command needs offline, then stop")
    flags.add_output_flags(parser, "folder for the merged model")
    return parser


@script(build_parser, extra="merge", check=read_request, own_download=True)
def main(args: Args) -> None:
    request = read_request(args)
    from llm_foundry.merge.merging.stage import combine

    combine(request, args.output_options)


if __name__ == "__main__":
    main()
