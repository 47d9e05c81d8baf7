"""Encode texts and conversations into a token store.

python data/tokenization/encode.py --input unique --output tokens --tokenizer tok
python data/tokenization/encode.py --input chats.jsonl --output tokens --tokenizer tok --max-length 4096 --show 3

An empty document is rejected. Each window counts as a document. --overlong truncate keeps a document's start, or that
of a conversation's example if it contains an answer. Conversations get no extra BOS or EOS. The manifest's
with_typed_tags counts the records that contain an added tag's string. In an agent's trace, which has a trace_id, the
<tool_response> tags of the system prompt and around observations are tokens.
"""

import argparse
import os
import re
import runpy
import sys
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script


def path_or_hub_name(text: str) -> str:
    match = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+(:[\d.]+-[\d.]+%?)?", text)
    return f"hf://datasets/{text}" if match and not Path(match[1]).exists() else text


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_input_flags(parser, expects="either")
    flags.add_output_flags(parser, "folder for the token store", rejects=True, appends=True)
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--tokenizer", required=True, help="a folder, or a name on the Hub")
    add("--bos", action=switch, help="start each document with BOS; if not given, as the tokenizer does")
    add("--eos", action=switch, default=True, help="end each document with EOS")
    add("--max-length", type=flags.at_least(1), metavar="N", help="tokens in a document; see --overlong")
    add("--stride", type=flags.at_least(0), default=0, metavar="N", help="tokens that two windows share")
    add("--overlong", choices=["drop", "truncate"], help="else texts become windows, and conversations are dropped")
    flags.add_chat_template_flag(parser, "else the tokenizer's")
    add("--thinking", action=switch, help="the template's mode for all answers; else each gets the one that fits it")
    add("--tags-as-tokens", action="store_true", help="trust the input: a <think> or <|fim_prefix|> is that token")
    add("--keep-scores", nargs="+", metavar="KEY", help="fields to store for pack.py --rehydrate, beside cluster sizes")
    add("--show", type=flags.at_least(1), metavar="N", help="print the first N records, with the trained tokens marked")
    what = "--input, which also takes a Hub data set as OWNER/NAME"
    add("--dataset-with-range", dest="input", nargs="+", type=path_or_hub_name, metavar="NAME:0-50", help=what)
    add("--output-dir", dest="output", type=flags.local_path, metavar="OUTPUT", help="the same as --output")
    flags.add_task_flags(parser)
    return parser


def import_transformers_without_torch() -> None:
    """Spare the seconds of importing torch, in which 100 MB are encoded. transformers looks for it only once."""
    if "torch" not in sys.modules:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that models are not available
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import transformers  # noqa: F401
        finally:
            del sys.modules["torch"]


@script(build_parser, extra="data")
def main(args: Args) -> None:
    if __name__ == "__main__":  # and no step of a recipe, whose process may train later
        import_transformers_without_torch()
    from llm_foundry.data.tokenization.stores.encoding import EncodingOptions, encode
    from llm_foundry.data.tokenization.stores.preview import show_rows
    from llm_foundry.shared.stages.manifest import find_manifest

    encode(args.input_options, args.output_options, args.task_options, args.options(EncodingOptions))
    if args.show and find_manifest(args.output):
        show_rows(args.output, args.tokenizer, args.show)


if __name__ == "__main__":
    main()
