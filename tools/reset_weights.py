"""Reinitialise a model's weights, by default all but its attention. --dry-run lists the tensors.

    python tools/reset_weights.py --model model --output reset --dry-run
    python tools/reset_weights.py --model model --reset 'layers.*.mlp' lm_head --output reset

A pattern matches whole parts of a weight's name, so layers.1 does not match layers.10, and may have a shell's
wildcards. `attention` means the attention modules and a hybrid's recurrent layers, without the norms around them.
`lm_head` also matches an embedding that is tied to it. Other tensors are copied bit for bit.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add = parser.add_argument
    add("--model", required=True, help="a folder, a checkpoint, or OWNER/NAME[@REVISION] on the Hub")
    add("--reset", nargs="+", metavar="PATTERN", help="only these weights; all if not given")
    add("--keep", nargs="+", metavar="PATTERN", help="but not these; attention, if neither flag is given")
    flags.add_seed_flag(parser, "the new values")
    add("--download-only", action="store_true", help="fetch what this command needs offline, then stop")
    flags.add_output_flags(parser, "folder for the new model")
    return parser


@script(build_parser, extra="distributed")
def main(args: Args) -> None:
    from llm_foundry.tools.surgery.reset import ResetOptions, reset_weights

    reset_weights(args.options(ResetOptions), args.output_options)


if __name__ == "__main__":
    main()
