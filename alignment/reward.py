"""Train a reward model on preference pairs.

    python alignment/reward.py --model assistant --input pairs.jsonl --holdout 0.02 --output judge

The same command continues from the newest checkpoint. For several ranks, start it with torchrun or srun.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.alignment.run_config import resolve_config, trainer_parser
from llm_foundry.alignment.training.startup import started
from llm_foundry.shared.cli import Parser, script


def build_parser() -> Parser:
    return trainer_parser(__file__, __doc__, pairs=True)


check_early = resolve_config  # tools/submit.py and tools/run.py call it before a job waits in the queue


@script(extra="trl")
def main(argv: list[str] | None = None) -> None:
    with started(build_parser().parse(argv)) as (config, out, stop):
        from llm_foundry.alignment.methods.reward import Reward
        from llm_foundry.alignment.training.run import train

        train(Reward, config, out, stop)


if __name__ == "__main__":
    main()
