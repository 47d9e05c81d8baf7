"""Print a model's loss, perplexity and bits per byte on each data set, as JSON lines.

python distributed/validate.py --model model --datasets packed/validation
python distributed/validate.py --model checkpoints --step 250 --datasets packed/news packed/books

With --output, it writes the curve of score against length instead, from the rows that one document fills.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.errors import UserError


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add, count = parser.add_argument, flags.at_least(1)
    add("--model", required=True, help="a model's folder or Hub name, a checkpoint, or a folder of checkpoints")
    add("--step", type=count, metavar="N", help="which of the checkpoints; the newest if not given")
    add("--datasets", nargs="+", required=True, metavar="PACKED", help="outputs of pack.py")
    add("--tokenizer", help="if the model has none")
    add("--batch-size", type=count, default=8, metavar="N", help="rows in one pass")
    add("--max-rows", type=count, metavar="N", help="score a fixed random sample of each data set")
    add("--baseline", metavar="MODEL", help="a second model for the curve, such as the one before a long phase")
    flags.add_download_flag(add)
    flags.add_output_flags(parser, "folder for scores.jsonl and length.png, by position in a document", required=False)
    return parser


def check_flags(args: Args) -> None:
    if not args.output and (args.baseline or args.dry_run or args.overwrite):
        raise UserError("--baseline, --dry-run and --overwrite need --output.")


@script(build_parser, extra="distributed", check=check_flags)
def main(args: Args) -> None:
    check_flags(args)
    if args.output:
        from llm_foundry.distributed.training.length_curve import write_length_curve

        names = ({"baseline": args.baseline} if args.baseline else {}) | {"model": args.model}
        write_length_curve(names, args.step, args.datasets, args.tokenizer, args.max_rows, args.output_options)
        return
    from llm_foundry.distributed.training.perplexity import print_scores
    from llm_foundry.distributed.training_config import TrainingConfig

    settings = TrainingConfig(per_device_train_batch_size=args.batch_size, eval_max_rows=args.max_rows)
    print_scores(args.model, args.step, args.datasets, args.tokenizer, settings)


if __name__ == "__main__":
    main()
