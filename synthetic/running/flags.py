"""The flags of every script that runs a workflow."""

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Parser
from llm_foundry.synthetic.serving.options import BACKENDS, add_model_flags


def add_run_flags(parser: Parser, output: str, backends: tuple[str, ...] = BACKENDS) -> None:
    flags.add_input_flags(parser, expects="rows")
    flags.add_output_flags(parser, output, rejects=True)
    add_model_flags(parser, backends)
    group = parser.add_argument_group("running", "On Slurm, each task of the array has a server of its own.")
    add, count = group.add_argument, flags.at_least(1)
    add("--limit", type=count, metavar="N", help="use only the first N records")
    add("--retry-failed", action="store_true", help="ask again for what a finished output has rejected as failed")
    add("--executor", choices=["local", "slurm"], default="local", help="one task here, or a job array")
    add("--tasks", type=count, metavar="N", help="shares of the work on Slurm; results do not depend on it")
    add("--workers", type=count, metavar="N", help="tasks at once on Slurm")
    flags.add_cluster_flag(group)
    flags.add_request_flags(group, gpus=True)
    flags.add_wait_flag(group, default=True)
