"""Reasons to save and stop before the last step."""

import os
import signal
import time
from types import FrameType
from typing import Any, Self


class StopRequest:
    """Notes SIGUSR1 and SIGTERM, so that the loop can finish its step, and keeps the time."""

    def __init__(self, max_minutes: float | None = None) -> None:
        self._deadline = time.monotonic() + 60 * max_minutes if max_minutes else None
        self._signal: str | None = None
        # torchrun dies of SIGUSR1 without passing it on, and its ranks would train on unseen.
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGUSR1, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        self._signal = signal.Signals(number).name

    def reason(self, seconds_needed: float) -> str | None:
        """Say why to stop now, if going on would need `seconds_needed` before the next chance."""
        if self._launcher not in (None, os.getppid()):
            return "the end of torchrun"
        out_of_time = self._deadline is not None and time.monotonic() + seconds_needed >= self._deadline
        return self._signal or ("the time limit" if out_of_time else None)
