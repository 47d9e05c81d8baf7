"""Have a model answer or continue a few prompts, and measure its speed and its drift out of a language's script.

python tools/try_model.py --model assistant --language pt --output replies.json
python tools/try_model.py --model base --input prompts.txt --split-text line --output base.json
python tools/try_model.py --model assistant --language hi --time-batches 1 8 32 --output speed.json

Prompts are the prompt, text or messages of --input, without a conversation's last answer. The model-written samples
are in English, Portuguese, German, Hindi and Bengali. Decoding is greedy without --temperature, and the model's own
penalties and sampling cut-offs are off.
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
    add("--model", required=True, help="a folder, or OWNER/NAME[@REVISION] on the Hub")
    add("--prompt", nargs="+", metavar="TEXT", help="without these or --input, samples in --language")
    flags.add_input_flags(parser, required=False, expects="rows")
    parser.set_defaults(text_key="prompt")
    flags.add_output_flags(parser, "JSON file for the replies and the figures")
    what = "if not given, chat where the tokenizer has a template, unless train.py made the model from scratch"
    add("--mode", choices=["chat", "completion"], help=what)
    add("--system-prompt", metavar="TEXT", help="a system turn for each chat that has none")
    add("--language", help="such as hin_Deva or hi; counts the replies that leave its script")
    add("--limit", type=count, default=64, metavar="N", help="to take from --input")
    add("--max-new-tokens", type=count, default=128, metavar="N", help="in a reply")
    flags.add_temperature_flag(parser)
    flags.add_seed_flag(parser, "the sampling")
    add("--batch-size", type=count, default=16, metavar="N", help="prompts that are answered at once")
    add("--time-batches", nargs="+", type=count, metavar="N", help="batch sizes at which to measure the speed")
    return parser


@script(build_parser, extra="tools")
def main(args: Args) -> None:
    from llm_foundry.shared.serving.sampler import SamplerOptions
    from llm_foundry.tools.generation.stage import TryModelOptions, try_model

    try_model(args.input_options, args.output_options, args.options(SamplerOptions), args.options(TryModelOptions))


if __name__ == "__main__":
    main()
