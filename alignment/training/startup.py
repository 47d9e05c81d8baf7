"""What every trainer's script does before it imports torch, which can take a minute on a cluster."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from llm_foundry.alignment.run_config import PostTrainingConfig, resolve_config
from llm_foundry.shared.cli import Args
from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.models.vllm_env import NO_TELEMETRY
from llm_foundry.shared.scheduler.preemption import StopRequest


@contextmanager
def start_run(args: Args) -> Iterator[tuple[PostTrainingConfig, OutputOptions, StopRequest]]:
    os.environ.update(NO_TELEMETRY)
    config = resolve_config(args)
    with StopRequest(config.run_control.max_minutes) as stop:
        yield config, args.output_options, stop
