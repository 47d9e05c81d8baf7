"""The flags of every script that runs a workflow."""

from dataclasses import dataclass
from typing import Any

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser
from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.serving.options import BACKENDS, SamplingParams, ServerOptions, add_model_flags

FOR_WRITING = SamplingParams(temperature=0.5, top_k=20, top_p=0.8, repetition_penalty=1.2)


@dataclass(frozen=True)
class WorkflowOptions:
    """The options of every workflow's script: input, output, executor, server and sampling."""

    reading: InputOptions
    out: OutputOptions
    tasks: TaskOptions
    server: ServerOptions
    sampling: SamplingParams
    limit: int | None = None
    retry_failed: bool = False

    @classmethod
    def of(cls, args: Args) -> "WorkflowOptions":
        groups: list[Any] = [OutputOptions, TaskOptions, ServerOptions, SamplingParams]
        out, tasks, server, sampling = (args.options(group) for group in groups)
        reading = args.input_options if "input" in args else InputOptions([], download_only=args.download_only)
        return cls(reading, out, tasks, server, sampling, getattr(args, "limit", None), args.retry_failed)


def add_workflow_flags(
    parser: Parser,
    output: str,
    backends: tuple[str, ...] = BACKENDS,
    sampling: SamplingParams = FOR_WRITING,
    reads: bool = True,
) -> None:
    """`reads` tells whether the script has an --input."""
    if reads:
        flags.add_input_flags(parser, expects="rows")
    else:
        parser.add_argument("--download-only", action="store_true", help="fetch the model, then stop")
    flags.add_output_flags(parser, output, rejects=True)
    add_model_flags(parser, sampling, backends)
    about = "On Slurm, each task of the array has a server of its own, and by default 8 CPUs and 48G for each GPU."
    group = parser.add_argument_group("running", about)
    add, count = group.add_argument, flags.at_least(1)
    if reads:
        add("--limit", type=count, metavar="N", help="use only the first N records")
    add("--retry-failed", action="store_true", help="ask again for what a finished output has rejected as failed")
    add("--executor", choices=["local", "slurm"], default="local", help="one task here, or a job array")
    add("--tasks", type=count, metavar="N", help="shares of the work on Slurm; results do not depend on it")
    add("--workers", type=count, metavar="N", help="tasks at once on Slurm")
    flags.add_cluster_flag(group)
    flags.add_request_flags(group, gpus=True)
    flags.add_wait_flag(group, default=True)


def add_prompt_flags(parser: Parser) -> None:
    add, count = parser.add_argument, flags.at_least(1)
    add("--prompt", default="{text}", metavar="TEMPLATE", help="{NAME} is a column, and other braces are text")
    add("--fill", nargs="+", metavar="NAME=VALUE", help="a value for {NAME} that all records share")
    add("--keep-columns", nargs="+", metavar="KEY", help="the input's columns to keep as metadata; all if not given")
    add("--samples", type=count, default=1, metavar="N", help="results for each prompt, each with its own seed")
    add("--max-input-tokens", type=count, default=8192, metavar="N", help="in the text of one prompt")
