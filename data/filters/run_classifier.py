"""Add a classifier's score to each text or conversation, with one worker on each GPU.

python data/filters/run_classifier.py --input corpus --output scored --model classifier --min-score 3
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_input_flags(parser, expects="either")
    flags.add_output_flags(parser, "folder for the scored records", rejects=True, appends=True, urls=True)
    add, count = parser.add_argument, flags.at_least(1)
    add("--model", required=True, help="an output of train_classifier.py, or such a model on the Hub")
    add("--score-key", default="score", metavar="KEY", help="for the model's output plus 1")
    add("--int-score-key", default="int_score", metavar="KEY", help="for that, rounded and clipped to 1-5")
    add("--min-score", type=float, metavar="SCORE", help="reject records whose rounded score is lower")
    add("--max-length", type=flags.at_least(4), metavar="N", help="tokens that are read; as in training if not given")
    add("--batch-size", type=count, default=32, metavar="N", help="records in one pass")
    add("--bf16", action="store_true", help="faster on a GPU, but scores then vary a little with the batch")
    flags.add_task_flags(parser, gpus=True)
    return parser


@script(build_parser, extra="data,distributed")
def main(args: Args) -> None:
    from llm_foundry.data.filters.classifier.annotate import AnnotationOptions, annotate

    annotate(args.input_options, args.output_options, args.task_options, args.options(AnnotationOptions))


if __name__ == "__main__":
    main()
