"""Train a model on its own completions with GRPO, rewarded by the gym, a reward model or your function.

    python alignment/grpo.py --model assistant --input tasks --output reasoner
    python alignment/grpo.py --model assistant --input prompts.jsonl --reward judge mine.py:brevity --output tuned

The same command continues from the newest checkpoint. For several ranks, start it with torchrun or srun.
"""

import runpy
from contextlib import nullcontext
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.alignment.rollouts import node
from llm_foundry.alignment.rollouts.engines import engine_or_url
from llm_foundry.alignment.run_config import build_trainer_parser, resolve_config, start_run
from llm_foundry.shared.cli import Args, Parser, script

PREFERS_VLLM = True  # shared/shell/job.sh reads this line


def build_parser() -> Parser:
    parser = build_trainer_parser(__file__, __doc__, truncates=False)
    add = parser.add_argument
    add("--reward", nargs="+", default=["gym"], metavar="gym|MODEL|FILE.py:NAME", help="their sum is the reward")
    add(
        "--rollouts",
        type=engine_or_url,
        default="auto",
        metavar="ENGINE|URL",
        help="colocate: vLLM on the training GPUs; node: on the job's last node; a vLLM server's URL; transformers, "
        "which waives vLLM; auto: colocate on GPUs, else transformers",
    )
    return parser


@script(build_parser, extra="trl", check=resolve_config, own_download=True)
def main(args: Args) -> None:
    with start_run(args) as (config, out, stop):
        only_checks = out.dry_run or config.prepare_only or config.reading.download_only
        reserves_node = config.rollouts == "node" and not only_checks
        with node.reserve_rollout_node() if reserves_node else nullcontext(True) as trains:
            if trains:
                from llm_foundry.alignment.methods.grpo import GrpoMethod
                from llm_foundry.alignment.training.run import train

                train(GrpoMethod, config, out, stop)


if __name__ == "__main__":
    main()
