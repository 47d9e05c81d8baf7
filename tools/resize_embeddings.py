"""Give every token a row in a model's embedding and head, add tokens, or pad the rows to a multiple.

python tools/resize_embeddings.py --model model --add-special-tokens '<|tool|>' --pad-to-multiple-of 128 --output out

Old tokens keep their logits, tied weights stay tied, and other tensors are copied bit for bit. A new token's row
starts as the mean of the old tokens' rows, also where it takes over a spare one. If an id has moved, or to add words
such as olá, which a byte-level tokenizer cannot decode as added tokens, use merge/transplant.py.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add, count = parser.add_argument, flags.at_least(1)
    add("--model", required=True, help="a folder, a checkpoint, or OWNER/NAME[@REVISION] on the Hub")
    add("--tokenizer", help="the model's own with more tokens; its own if not given")
    add("--add-tokens", nargs="+", metavar="TOKEN", help="text that is never split")
    add("--add-special-tokens", nargs="+", metavar="TOKEN", help="markers, which decoding can leave out")
    what = "may drop spare rows; else the model's rows, or more if tokens need them"
    add("--size", type=count, metavar="ROWS", help=what)
    add("--pad-to-multiple-of", type=count, default=1, metavar="N", help="the rows")
    add("--download-only", action="store_true", help="fetch what this command needs offline, then stop")
    flags.add_output_flags(parser, "folder for the resized model")
    return parser


@script(build_parser, extra="distributed")
def main(args: Args) -> None:
    from llm_foundry.tools.surgery.resize import ResizeOptions, resize

    resize(args.options(ResizeOptions), args.output_options)


if __name__ == "__main__":
    main()
