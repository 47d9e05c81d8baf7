"""Add a classifier's score to each text or conversation, and keep the best.

python data/filters/run_classifier.py --input corpus --output scored --model classifier --min-score 3
python data/filters/run_classifier.py --input scored --output best --keep-top 10%

An existing field of a score's name gets _ appended. Probabilities are a softmax, or a sigmoid for a multi-label head. A
transformers model has one worker for each GPU. The others use all cores, with a copy of the model in each process.
Without --model, --keep-top ranks by the records' own --score-key, and rejects one without it as no_score. It takes 8
bytes of memory for each record, and the manifest has the lowest kept score as threshold.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.data.filters.classifier.options import LABEL_KEY, AnnotationOptions
from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.units import parse_count_or_share


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_input_flags(parser, expects="either")
    flags.add_output_flags(parser, "folder for the scored records", rejects=True, appends=True, urls=True)
    add, count = parser.add_argument, flags.at_least(1)
    add("--model", help="an output of train_classifier.py, a transformers classifier, or a fastText file")
    add("--label", metavar="NAME", help="of a model with several: the one whose probability is the score")
    what = "keep exactly this share, such as 10%%; without --model, by the scores that the records have"
    add("--keep-top", type=parse_count_or_share, metavar="SHARE", help=what)
    add("--score-key", default="score", metavar="KEY", help="for a label's probability, or a single output plus 1")
    add("--int-score-key", default="int_score", metavar="KEY", help="for the latter, rounded and clipped to 1-5")
    add("--min-score", type=float, metavar="SCORE", help="reject records whose probability or rounded score is lower")
    add("--max-length", type=flags.at_least(4), metavar="N", help="tokens that are read; as in training if not given")
    add("--batch-size", type=count, default=32, metavar="N", help="records in one pass")
    add("--bf16", action="store_true", help="faster on a GPU, but scores then vary a little with the batch")
    flags.add_task_flags(parser, gpus=True)
    return parser


def check(args: Args) -> None:
    if not args.model and (args.label or not args.keep_top):
        raise UserError("Give --model, or --keep-top without --label to select by the scores that the records have.")
    if args.executor == "jobs":
        raise UserError("--executor jobs cannot send a model or its scores. Use local, slurm or ray.")
    if len({args.score_key, args.int_score_key, LABEL_KEY}) < 3:
        raise UserError(f"--score-key and --int-score-key must differ, and neither may be {LABEL_KEY}.")
    if args.keep_top and args.keep_top >= 1:
        raise UserError(f"--keep-top {args.keep_top} is no share below 1. Write a tenth as 10% or 0.1.")
    if args.keep_top and args.min_score is not None:
        raise UserError("--keep-top finds the threshold that --min-score gives. Give one of them.")
    if args.keep_top and args.append:
        raise UserError("--keep-top ranks all records at once. Score with --append, and select in a second command.")


@script(build_parser, extra="data,distributed", check=check)
def main(args: Args) -> None:
    check(args)
    from llm_foundry.data.filters.classifier.annotate import annotate

    annotate(args.input_options, args.output_options, args.task_options, args.options(AnnotationOptions))


if __name__ == "__main__":
    main()
