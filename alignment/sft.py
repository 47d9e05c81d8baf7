"""Fine-tune a model on conversations, raw or in a token store.

    python alignment/sft.py --model model --input chats.jsonl --holdout 0.02 --output assistant
    python alignment/sft.py --model model --input chats.jsonl replay.jsonl --weights 0.7 0.3 --output assistant
    python alignment/sft.py --model model --input tokens --output assistant --set lora.r=16 training.packing=true

The same command continues from the newest checkpoint. For several ranks, start it with torchrun or srun.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.alignment.run_config import build_trainer_parser, resolve_config, start_run
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.inputs.weights import SHARED, weight


def build_parser() -> Parser:
    parser = build_trainer_parser(__file__, __doc__)
    what = f"each input's share of the trained tokens; '{SHARED}' joins an input to the one before"
    parser.add_argument("--weights", nargs="+", type=weight, metavar="WEIGHT", help=what)
    return parser


@script(build_parser, extra="trl", check=resolve_config, own_download=True)
def main(args: Args) -> None:
    with start_run(args) as (config, out, stop):
        from llm_foundry.alignment.methods.sft import SftMethod
        from llm_foundry.alignment.training.run import train

        train(SftMethod, config, out, stop)


if __name__ == "__main__":
    main()
