"""Have a judge model compare two models' replies, and report the first one's win rate.

    python evals/judge.py --input prompts.jsonl --replies new-replies old-replies --output judged \\
        --model Qwen/Qwen3-32B --endpoint http://node7:8000/v1
    python evals/judge.py --input pairs.jsonl --output agreement --model Qwen/Qwen3-32B

Make the replies with synthetic/generate.py --temperature 0 --repetition-penalty 1. Without --replies, the input is
preference pairs, and the result is the judge's agreement with them.

Replies are matched to prompts by id, and are held in memory. If more prompts than --max-malformed lack one, the run
stops before any request. In preference pairs, `chosen` stands for the first model.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.flags import local_path
from llm_foundry.shared.generation.flags import WorkflowOptions, add_workflow_flags
from llm_foundry.shared.serving.options import SamplingParams
from llm_foundry.shared.utils.errors import UserError


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add_workflow_flags(parser, "folder for the verdicts and summary.json", sampling=SamplingParams(temperature=0.0))
    add = parser.add_argument
    what = "two outputs of synthetic/generate.py, or files with id and text; the win rate is the first one's"
    add("--replies", nargs="+", type=local_path, metavar="PATH", help=what)
    add("--labels", type=local_path, metavar="FILE", help="people's choices: id, and a label that is A, B or tie")
    add("--judge-prompt", type=local_path, metavar="FILE", help="a text with {prompt}, {reply_a} and {reply_b}")
    add("--allow-sampled", action="store_true", help="compare replies that were not made greedily")
    return parser


def check(args: Args) -> None:
    if args.replies and len(args.replies) != 2:
        raise UserError(f"--replies takes two paths, one for each model, and got {len(args.replies)}.")
    if args.labels and not args.replies:
        raise UserError("--labels needs --replies. Preference pairs are their own labels.")


@script(build_parser, extra="evals,synth", check=check, own_download=True)
def main(args: Args) -> None:
    check(args)
    from llm_foundry.evals.judging.stage import JudgeOptions, judge

    judge(args.options(JudgeOptions), WorkflowOptions.of(args))


if __name__ == "__main__":
    main()
