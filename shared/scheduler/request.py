"""The resources that a user asks of a cluster."""

import dataclasses
from dataclasses import dataclass

from llm_foundry.shared.utils.units import format_duration, format_memory


@dataclass(frozen=True)
class ResourceRequest:
    """What a user asked of a cluster. GPUs, CPUs and memory are per node; time is in seconds, and memory in MiB."""

    partition: str | None = None
    time: int | None = None
    nodes: int | None = None
    gpus: int | None = None
    cpus: int | None = None
    memory: int | None = None

    def to_argv(self) -> list[str]:
        """Return the flags that ask for the same."""
        texts = {"time": self.time and format_duration(self.time), "memory": self.memory and format_memory(self.memory)}
        given = {name: value for name, value in (dataclasses.asdict(self) | texts).items() if value is not None}
        return [word for name, value in given.items() for word in (f"--{name}", str(value))]
