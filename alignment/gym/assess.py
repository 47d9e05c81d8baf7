"""Have a model answer gym rows, and report its pass rate by task, language and difficulty.

python alignment/gym/assess.py --model assistant --input gym/test --output assessed
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script

PREFERS_VLLM = True  # shared/shell/job.sh reads this line


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add, count = parser.add_argument, flags.at_least(1)
    add("--model", required=True, help="a folder or OWNER/NAME[@REVISION] on the Hub, with a chat template")
    flags.add_input_flags(parser, expects="rows")
    parser.set_defaults(text_key="prompt")  # by which a table's header is found
    flags.add_output_flags(parser, "folder for the scored completions and the report", rejects=True)
    add("--max-new-tokens", type=count, default=512, metavar="N", help="in a completion")
    flags.add_temperature_flag(parser)
    add("--samples", type=count, default=1, metavar="N", help="completions of each row")
    flags.add_seed_flag(parser, "the sampling")
    add("--batch-size", type=count, default=16, metavar="N", help="prompts in one pass of transformers")
    add("--backend", choices=["transformers", "vllm"], default="transformers", help="what runs the model")
    return parser


@script(build_parser, extra="trl")
def main(args: Args) -> None:
    from llm_foundry.alignment.gym.grading.assessment import assess
    from llm_foundry.shared.serving.sampler import SamplerOptions

    assess(args.input_options, args.output_options, args.options(SamplerOptions))


if __name__ == "__main__":
    main()
