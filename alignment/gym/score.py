"""Score the completions of gym rows, and report the pass rates.

python alignment/gym/score.py --input answered.jsonl --output scored
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_input_flags(parser, expects="rows")
    parser.set_defaults(text_key="prompt")  # by which a table's header is found
    flags.add_output_flags(parser, "folder for the rows with their rewards, and the report", rejects=True, urls=True)
    parser.add_argument("--completion-key", default="completion", metavar="KEY", help="the field that is scored")
    flags.add_task_flags(parser)
    return parser


@script(build_parser, extra="data")
def main(args: Args) -> None:
    from llm_foundry.alignment.gym.grading.completions import score_completions

    score_completions(args.input_options, args.output_options, args.task_options, args.completion_key)


if __name__ == "__main__":
    main()
