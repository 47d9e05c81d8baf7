"""Train a student on a teacher's next-token distributions. Their tokenizers and chat templates may differ.

    python alignment/distill.py --model base --teacher assistant --input chats.jsonl --output distilled
    python alignment/distill.py --model assistant --teacher instruct --input tasks --on-policy --output practised

The same command continues from the newest checkpoint. For several ranks, start it with torchrun or srun.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.alignment.run_config import build_trainer_parser, resolve_config, start_run
from llm_foundry.shared.cli import Args, Parser, script

PREFERS_VLLM = True  # shared/shell/job.sh reads this line


def build_parser() -> Parser:
    parser = build_trainer_parser(__file__, __doc__)
    add = parser.add_argument
    add("--teacher", required=True, metavar="MODEL", help="a chat model: a folder, or a name on the Hub")
    add("--on-policy", action="store_true", help="train on the student's own answers to the input's prompts")
    add(
        "--rollouts",
        choices=["auto", "colocate", "transformers"],
        default="auto",
        help="what samples them. colocate: vLLM on the training GPUs; auto: that on GPUs, else transformers",
    )
    return parser


@script(build_parser, extra="trl", check=resolve_config, own_download=True)
def main(args: Args) -> None:
    with start_run(args) as (config, out, stop):
        from llm_foundry.alignment.methods.distill import DistillMethod
        from llm_foundry.alignment.training.run import train

        train(DistillMethod, config, out, stop)


if __name__ == "__main__":
    main()
