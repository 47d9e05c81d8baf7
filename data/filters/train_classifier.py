"""Train a classifier on texts or conversations that have a score from 1 to 5, or on good examples against a pool.

python data/filters/train_classifier.py --positives good.jsonl --input corpus --output selector
python data/filters/train_classifier.py --input scored/ --output classifier --model FacebookAI/xlm-roberta-base

--positives takes what --input does, but no --subset or --split. The manifest has three held-out figures: auc,
auc_like_lengths for passages of like lengths, and auc_of_length for length alone. A hash of the text and --seed decides
what is held out. In fine-tuning, every rank holds all tokens in memory, and --global-batch-size decides the result, so
a run may continue on other GPUs. Dropout is off. The manifest lists each evaluation: accuracy, macro precision, recall,
F1 and the confusion matrix, or with --positives the AUC.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.data.filters.classifier.options import ClassifierOptions
from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.scheduler.preemption import StopRequest
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.units import parse_count_or_share


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_input_flags(parser, expects="either")
    flags.add_output_flags(parser, "folder for the model and its tokenizer", rejects=True)
    add, count = parser.add_argument, flags.at_least(1)
    add("--positives", nargs="+", metavar="IN", help="good examples, to be told from --input; no scores are needed")
    add("--model", help="an encoder or a decoder, as a folder or a name on the Hub; else --positives fits n-grams")
    add("--score-key", default="score", metavar="KEY", help="the field that holds the score")
    what = "with --positives, the most to sample of them and of --input"
    add("--max-examples", type=flags.at_least(20), default=20_000, metavar="N", help=what)
    add("--holdout", type=parse_count_or_share, metavar="N|SHARE", help="to evaluate on; else a fifth, up to 20,000")
    flags.add_seed_flag(parser, "the head, the samples, the held-out records and the order")
    add = parser.add_argument_group("training --model").add_argument
    add("--freeze-backbone", action="store_true", help="train the head alone; otherwise, try a rate near 2e-5")
    add("--max-length", type=flags.at_least(4), default=512, metavar="N", help="tokens that are read of each record")
    add("--global-batch-size", type=count, default=256, metavar="N", help="records in one step")
    add("--batch-size", type=count, default=32, metavar="N", help="records in one pass; it only saves memory")
    add("--learning-rate", type=flags.share, default=3e-4, metavar="RATE", help="which falls linearly to 0")
    add("--epochs", type=count, default=20, metavar="N", help="passes over the data")
    add("--eval-steps", type=count, default=1000, metavar="N", help="steps between evaluations, and saves")
    add("--bf16", action="store_true", help="compute in bfloat16")
    flags.add_task_flags(parser, one_task=True, gpus=True)
    return parser


def check(args: Args) -> None:
    if not args.model and not args.positives:
        raise UserError("Give --model to learn the scores of --input, or --positives to learn from good examples.")


@script(build_parser, extra="data,distributed", check=check, own_download=True)
def main(args: Args) -> None:
    check(args)
    reading, out, options = args.input_options, args.output_options, args.options(ClassifierOptions)
    if args.model and not args.download_only:
        with StopRequest() as stop:
            from llm_foundry.data.filters.classifier.train_transformer import train_transformer

            train_transformer(reading, out, options, stop)
        return
    from llm_foundry.data.filters.classifier.train import download, train_ngrams

    if args.download_only:
        download(reading, options)
    else:
        train_ngrams(reading, out, options)


if __name__ == "__main__":
    main()
