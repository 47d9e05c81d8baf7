"""Score models on benchmarks with lm-evaluation-harness. Only what --output lacks is computed.

python evals/run.py --model checkpoints --language sw en --output scores
python evals/run.py --model checkpoints --benchmarks portuguese --output scores
python evals/run.py --model model OWNER/NAME@REVISION --benchmarks arc_easy quiz.csv held_out.jsonl --output scores

If a model or a benchmark fails, the exit code is 1, or 2 for a wrong name or file. Near its time limit, a job stops
between benchmarks and starts again. If training adds or deletes checkpoints while an array's tasks start, some may be
left for the next run. Data sets that --download-only has copied to $LLM_FOUNDRY_CACHE/benchmarks/ are used until you
delete them. This script and report.py can be steps of a recipe, though not with `array`.
"""

import argparse
import runpy
from contextlib import suppress
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.evals.scoring.settings import EvalOptions, EvalSettings, assignment, batch_size, shard
from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.errors import UserError

PREFERS_VLLM = True  # shared/shell/job.sh reads this line


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add, count = parser.add_argument, flags.at_least(1)
    kinds = "model folders, checkpoints, a run's folder of them, or OWNER/NAME[@REVISION] on the Hub"
    pattern = "where the revision may be a pattern such as 'step-*'"
    add("--model", nargs="+", required=True, help=f"{kinds}, {pattern}; LABEL=MODEL names one")
    suites = "suites (portuguese, hindi, bengali, german, english, or a TOML file)"
    what = f"{suites}, the harness's tasks and groups, or your own files"
    add("--benchmarks", nargs="+", metavar="NAME", help=f"{what}; LANGUAGE=NAME says which language one is in")
    add("--language", nargs="+", metavar="CODE", help="the harness's tasks in these, such as por_Latn, por or pt-BR")
    add("--probe", nargs="+", metavar="FILE", help="files of text and label to fine-tune and score each model on")
    add("--include-path", nargs="+", type=flags.local_path, metavar="DIR", help="more tasks and data; searched first")
    add("--encoding", type=flags.encoding, default=flags.AUTO, help="of your files without a byte-order mark")
    add("--output", type=flags.local_path, required=True, help="folder of scores, which later commands add to")
    add("--overwrite", action="store_true", help="not needed: what changed is scored again, and the rest never")
    add("--dry-run", action="store_true", help="check the command, list the tasks and what is missing, then stop")
    add("--download-only", action="store_true", help="fetch the models and data sets for an offline node, then stop")

    add = parser.add_argument_group("settings", "A change to any of these scores again.").add_argument
    add("--backend", choices=["transformers", "vllm"], default=EvalSettings.backend, help="what runs the model")
    dtypes = ["auto", "float32", "bfloat16", "float16"]
    what = "auto is the one that the model is trained in; on a CPU that has it, bfloat16 is several times as fast"
    add("--dtype", choices=dtypes, default=EvalSettings.dtype, help=what)
    add("--num-fewshot", type=flags.at_least(0), metavar="N", help="examples in a prompt; else the suite's or task's")
    add("--limit", type=count, metavar="N", help="score only each task's first items")
    add("--apply-chat-template", action="store_true", help="use the model's chat template, with examples as turns")
    add("--system-prompt", metavar="TEXT", help="goes before every prompt")
    add("--add-bos", action=argparse.BooleanOptionalAction, help="before plain prompts; else as the tokenizer does")
    add("--max-length", type=count, metavar="TOKENS", help="of a prompt and its answer; else the model's context")
    windows = "score your texts in windows that are the same for every tokenizer, each after its first word"
    add("--window-bytes", type=flags.at_least(32), metavar="N", help=windows)
    add("--max-new-tokens", type=count, metavar="N", help="of a generated answer; else the task's")
    add("--think-end-token", metavar="TEXT", help="what ends reasoning; </think> if the applied template has that")
    add("--gen-kwargs", nargs="+", type=assignment, metavar="KEY=VALUE", help="such as do_sample=true temperature=0.7")
    add("--model-args", nargs="+", type=assignment, metavar="KEY=VALUE", help="for the back end: peft=adapter")
    identifier = (
        "what tells the language of replies to your instructions: glotlid, fasttext-176, a fastText file or none"
    )
    add("--lid-model", default=EvalSettings.lid_model, metavar="MODEL", help=identifier)
    flags.add_seed_flag(parser, "the examples in prompts, and sampling", EvalSettings.seed)

    add = parser.add_argument_group("settings of --probe", "A change to these repeats the probes.").add_argument
    add("--probe-seeds", type=flags.at_least(2), default=EvalSettings.probe_seeds, metavar="N", help="runs for a model")
    add("--probe-epochs", type=count, metavar="N", help="else 3, or as many as give 200 steps")
    add("--probe-learning-rate", type=float, default=EvalSettings.probe_learning_rate, metavar="RATE", help="its peak")
    add("--probe-batch-size", type=count, default=EvalSettings.probe_batch_size, metavar="N", help="rows in a step")

    add = parser.add_argument_group("running").add_argument
    add("--batch-size", type=batch_size, default=EvalOptions.batch_size, metavar="N|auto", help="auto suits the device")
    add("--gpus-per-model", type=count, default=EvalOptions.gpus_per_model, metavar="N", help="for a large model")
    add("--workers", type=count, metavar="N", help="models at once; as many as the GPUs take if not given")
    add("--shard", type=shard, metavar="I/N|array", help="take every Nth model, from number I (0 is the first)")
    add("--worker", help=argparse.SUPPRESS)  # one model, as JSON: how a sweep starts its own processes
    return parser


def check_flags(args: Args) -> None:
    from llm_foundry.evals.benchmarks.language_suites import read_language

    args.benchmarks = args.benchmarks or None  # a config file may hold an empty list
    if not (languages := args.options(EvalOptions).list_languages()) and not args.benchmarks and not args.probe:
        raise UserError("Required: --language, --benchmarks or --probe. See --help.")
    with suppress(ModuleNotFoundError):  # where a job is submitted from another environment, the job checks them
        for word in languages:
            read_language(word)
        from llm_foundry.evals.benchmarks.catalogue import split_language

        for word in args.benchmarks or ():  # a recipe's file is not there yet, but its language can be checked
            split_language(word)
    EvalSettings.from_args(args)


@script(build_parser, extra="evals", check=check_flags, own_download=True)
def main(args: Args) -> None:
    from llm_foundry.evals.scoring.sweep import run_sweep

    check_flags(args)
    run_sweep(EvalSettings.from_args(args), args.options(EvalOptions))


if __name__ == "__main__":
    main()
