"""Pretrain a language model. The same command continues from the newest checkpoint.

    python distributed/train.py --config distributed/configs/tiny.toml --tokenizer tok \\
        --datasets packed/train --validation packed/validation --checkpoint checkpoints --output model

For several ranks, start it with torchrun or srun instead of python.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.distributed.converting.files import check_config_origin
from llm_foundry.distributed.run_config import SECTIONS, PretrainingConfig, resolve_config
from llm_foundry.distributed.runs.phase_configs import split_phases
from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.inputs.weights import SHARED, weight


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__, sections=SECTIONS)
    parser.check_config = check_config_origin
    add = parser.add_argument
    what = "override keys of --config; those of a phase as in phases.2.steps=1000"
    add("--set", nargs="+", action="extend", metavar="SECTION.KEY=VALUE", help=what)
    add("--tokenizer", help="the one that encoded the data; it is saved with the model")
    add("--datasets", nargs="+", metavar="PACKED", help="outputs of pack.py, pooled unless there are --weights")
    what = f"each data set's share of the tokens; '{SHARED}' joins one to the one before"
    add("--weights", nargs="+", type=weight, metavar="WEIGHT", help=what)
    what = "a file of [[data.sources]] in place of the config's, as tools/mixture.py writes; paths start at the file"
    add("--sources", type=flags.local_path, metavar="FILE", help=what)
    add("--epochs", type=float, metavar="N", help="of the first data set; with --weights, this sets the run's length")
    add("--limit-epochs", action="store_true", help="lower training.max_steps if the run would overfit so little text")
    add("--validation", nargs="+", metavar="PACKED", help="held-out outputs of pack.py")
    add("--checkpoint", type=flags.local_path, required=True, metavar="DIR", help="folder for checkpoints")
    add("--seed", type=flags.at_least(0), metavar="N", help="replaces training.seed")
    add("--resume", action="store_true", help="continue from the newest checkpoint, as happens anyway")
    add("--separate-runs", action="store_true", help="other data or settings start anew, in a subfolder of DIR")
    add("--link-checkpoints", type=flags.local_path, metavar="LINK", help="make a link to that subfolder in training")
    add("--branch-from", type=flags.local_path, metavar="CHECKPOINT", help="start a new run from another run's step")
    add("--dummy-data", type=flags.at_least(2), metavar="SEQ_LEN", help="a sanity run on random rows of this length")
    add("--is-phi3", action="store_true", help="a [model] without model_type is Phi-3 instead of RoBERTa")
    add("--masking-prob", type=flags.share, metavar="SHARE", help="replaces training.masking_prob, which is 0.15")
    add("--wandb-project", metavar="NAME", help="report to this project on Weights & Biases")
    add("--wandb-entity", metavar="NAME", help="the user or team that owns it")
    add("--download-only", action="store_true", help="fetch what this command needs offline, then stop")
    flags.add_output_flags(parser, "folder for metrics.jsonl and the finished model")
    return parser


def read_configs(args: Args) -> list[PretrainingConfig]:
    return split_phases(resolve_config(args))


@script(build_parser, extra="distributed", check=read_configs, own_download=True)
def main(args: Args) -> None:
    from llm_foundry.shared.scheduler.preemption import StopRequest

    configs = read_configs(args)
    # Before torch is imported, which can take a minute on a cluster.
    with StopRequest(configs[0].training.max_minutes) as stop:
        from llm_foundry.distributed.runs.driver import train

        train(configs, args.output_options, stop)


if __name__ == "__main__":
    main()
