"""The config of a post-training run: flags and sections, checked as far as they can be without importing TRL."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser
from llm_foundry.shared.flags import InputOptions, OutputOptions
from llm_foundry.shared.inputs.weights import WeightedInput, weigh_inputs
from llm_foundry.shared.models.vllm_env import NO_TELEMETRY
from llm_foundry.shared.scheduler.preemption import StopRequest
from llm_foundry.shared.training.tracking_config import TrackingConfig
from llm_foundry.shared.utils.config import build, override_sections
from llm_foundry.shared.utils.errors import UserError

SECTIONS = ("training", "lora", "parallel", "tracking")


@dataclass(frozen=True)
class RunControl:
    """The keys of `[training]` that TRL lacks."""

    max_minutes: float | None = None
    """Save and stop before this much time has passed since the script started."""
    milestone_steps: int | None = None
    """Keep a loadable model at each multiple."""
    max_loss_rise: float | None = None
    """How far the figure that a method watches may rise before the run has diverged. By default, the method's own."""

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            if value is not None and value <= 0:
                raise UserError(f"training.{key} must be above 0, not {value}.")


@dataclass(frozen=True)
class ShardingConfig:
    """`[parallel]`. It changes speed and memory, never the result."""

    strategy: Literal["ddp", "fsdp"] = "ddp"
    reshard_after_forward: bool = True
    cpu_offload: bool = False

    def __post_init__(self) -> None:
        if self.cpu_offload and self.strategy != "fsdp":
            raise UserError('parallel.cpu_offload needs strategy = "fsdp".')


@dataclass(frozen=True)
class PostTrainingConfig:
    """All settings of a post-training run."""

    model: str
    reading: InputOptions
    training: dict[str, Any]
    """For the method's TRL config."""
    lora: dict[str, Any] | None
    """For peft's LoraConfig. None trains all weights."""
    run_control: RunControl
    parallel: ShardingConfig
    tracking: TrackingConfig
    where: str
    """What to name in a message about a key."""
    validation: list[str] | None = None
    holdout: float = 0.0
    max_rejected: float = 0.2
    overlong: str = "drop"
    chat_template: str | None = None
    output_dtype: str | None = None
    prepare_only: bool = False
    plain: bool = False
    reference: str | None = None
    teacher: str | None = None
    on_policy: bool = False
    reward: list[str] = field(default_factory=list)
    rollouts: str = "auto"
    mixture: list[WeightedInput] = field(default_factory=list)

    @property
    def truncates(self) -> bool:
        return self.overlong == "truncate"

    @property
    def validates(self) -> bool:
        return bool(self.validation or self.holdout)


def build_trainer_parser(file: str, description: str | None, *, truncates: bool = True, pairs: bool = False) -> Parser:
    parser = Parser(file, description, sections=SECTIONS)
    add = parser.add_argument
    add("--model", required=True, help="a folder, or a name on the Hub")
    flags.add_input_flags(parser, expects="rows")
    parser.set_defaults(text_key="chosen" if pairs else "prompt")  # the column by which a table's header is found
    flags.add_output_flags(parser, "folder for metrics.jsonl and the finished model", rejects=True)
    add("--set", nargs="+", action="extend", metavar="SECTION.KEY=VALUE", help="override keys of --config")
    add("--seed", type=flags.at_least(0), metavar="N", help="replaces training.seed")
    add("--validation", nargs="+", metavar="INPUT", help="held-out records")
    add("--holdout", type=flags.share, default=0.0, metavar="SHARE", help="or: hold out this share of the prompts")
    flags.add_chat_template_flag(parser, "else the model's, or chatml if it has none")
    if truncates:
        add("--overlong", choices=["drop", "truncate"], default="drop", help="beyond training.max_length")
    if pairs:
        add("--plain", action="store_true", help="pairs are plain text, which gets no chat template")
    what = "refuse the input if more of its records cannot be trained on"
    add("--max-rejected", type=flags.share, default=PostTrainingConfig.max_rejected, metavar="SHARE", help=what)
    add("--prepare-only", action="store_true", help="check and encode the input, then stop; this needs no GPU")
    dtypes = ["float32", "bfloat16", "float16"]
    add("--output-dtype", choices=dtypes, help="else that of --model; for DPO, GRPO and distillation float32")
    return parser


def resolve_config(args: Args) -> PostTrainingConfig:
    sections, where = args.sections, str(args.config or "--set")
    override_sections(sections, args.set or [], SECTIONS, where)
    if args.validation and args.holdout:
        raise UserError("Give --validation or --holdout, not both.")
    training = dict(sections.get("training", {}))
    if args.seed is not None:
        training["seed"] = args.seed
    run_control = {each.name: training.pop(each.name) for each in fields(RunControl) if each.name in training}
    resolved = {
        "reading": args.input_options,
        "training": training,
        "lora": sections.get("lora"),
        "run_control": build(RunControl, run_control, f"{where} [training]"),
        "parallel": build(ShardingConfig, sections.get("parallel", {}), f"{where} [parallel]"),
        "tracking": TrackingConfig.from_section(sections.get("tracking", {}), where),
        "where": where,
        "mixture": weigh_inputs(args.input, getattr(args, "weights", None)),
    }
    return flags.options(PostTrainingConfig, Args(**vars(args) | resolved))


@contextmanager
def start_run(args: Args) -> Iterator[tuple[PostTrainingConfig, OutputOptions, StopRequest]]:
    os.environ.update(NO_TELEMETRY)
    config = resolve_config(args)
    with StopRequest(config.run_control.max_minutes) as stop:
        yield config, args.output_options, stop
