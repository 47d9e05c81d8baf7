"""Count the tokens of texts or conversations. Without --tokenizer, add up those of the stages below folders.

python tools/count_tokens.py --input web books.jsonl --tokenizer tok
python tools/count_tokens.py --input runs/first

A text is counted without BOS and EOS, and with control tokens as text. A conversation is counted, or rejected, as
encode.py would. Sums of manifests are kept apart for each script and tokenizer, since a store, its split and their
packed rows hold the same tokens. Copies of a stage count once, but two runs over the same text both count. Unfinished
and damaged stages are listed and not counted.
"""

import runpy
import tempfile
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.errors import UserError


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_input_flags(parser, expects="either")
    flags.add_token_count_flag(parser)
    flags.add_chat_template_flag(parser, "else the tokenizer's")
    flags.add_output_flags(parser, "folder for the counts, with which a long count resumes", required=False)
    parser.set_defaults(keep_rejected="sample")
    flags.add_task_flags(parser)
    return parser


@script(build_parser, extra="data")
def main(args: Args) -> None:
    if not args.tokenizer:
        if args.output or args.chat_template:
            raise UserError("--output and --chat-template are for counting, which needs --tokenizer.")
        from llm_foundry.tools.corpora.totals import format_totals

        print(format_totals(args.input))
        return
    if not args.output and args.executor != "local":
        raise UserError(f"--executor {args.executor} needs --output, where its tasks leave their counts.")
    from llm_foundry.tools.corpora.token_counts import count_tokens

    with tempfile.TemporaryDirectory() as scratch:
        args.output = args.output or Path(scratch)
        count_tokens(args.input_options, args.output_options, args.task_options, args.tokenizer, args.chat_template)


if __name__ == "__main__":
    main()
