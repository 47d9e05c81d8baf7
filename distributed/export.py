"""Export a checkpoint as a folder that transformers' from_pretrained loads.

python distributed/export.py --checkpoint checkpoints --step 250 --output model-250
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    parser.add_argument("--checkpoint", type=flags.local_path, required=True, metavar="DIR", help="one, or their root")
    parser.add_argument("--step", type=flags.at_least(1), metavar="N", help="the newest if not given")
    flags.add_output_flags(parser, "folder for the model and its tokenizer")
    return parser


@script(build_parser, extra="distributed")
def main(args: Args) -> None:
    from llm_foundry.distributed.checkpointing.export import export_checkpoint

    export_checkpoint(args.checkpoint, args.step, args.output_options)


if __name__ == "__main__":
    main()
