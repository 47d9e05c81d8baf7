"""Train a reward model on preference pairs.

    python alignment/reward.py --model assistant --input pairs.jsonl --holdout 0.02 --output judge

The same command continues from the newest checkpoint. For several ranks, start it with torchrun or srun.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.alignment.run_config import build_trainer_parser, resolve_config, start_run
from llm_foundry.shared.cli import Args, Parser, script


def build_parser() -> Parser:
    return build_trainer_parser(__file__, __doc__, pairs=True)


@script(build_parser, extra="trl", check=resolve_config, own_download=True)
def main(args: Args) -> None:
    with start_run(args) as (config, out, stop):
        from llm_foundry.alignment.methods.reward import RewardMethod
        from llm_foundry.alignment.training.run import train

        train(RewardMethod, config, out, stop)


if __name__ == "__main__":
    main()
