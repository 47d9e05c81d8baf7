"""OpenMP spin control: keeps torch's CPU threads from spinning while other processes want the CPUs.

OpenMP's threads spin as they wait for each other. Beside a busy process, they spend their time slices waiting for a
thread that is not running, and a step takes ten times as long. OMP_WAIT_POLICY=PASSIVE prevents that, but costs an idle
machine a fifth of its speed, and cannot be changed later. GNU OpenMP also stops spinning while it has more threads than
CPUs (see GOMP_SPINCOUNT in its manual), so we park spare ones for as long as the process is being preempted.
"""

import os
import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_INTERVAL_SECONDS, _MAX_PREEMPTIONS = 0.5, 20


@contextmanager
def spin_only_when_idle() -> Iterator[None]:
    """Watch for other busy processes in a block. The threads that compute stay the same, and so do the results."""
    if (threads := torch.get_num_threads()) == 1 or torch.cuda.is_available():
        yield
        return
    done = threading.Event()
    (watcher := threading.Thread(target=_watch, args=(done, threads), daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _watch(done: threading.Event, threads: int) -> None:
    while not done.is_set():
        if _is_preempted(done):
            released = threading.Event()
            for _ in range(len(os.sched_getaffinity(0)) // (threads - 1)):  # the CPUs that OpenMP counts
                threading.Thread(target=_park_team, args=(released,), daemon=True).start()
            while _is_preempted(done):
                pass
            released.set()


def _park_team(released: threading.Event) -> None:
    torch.ones(1 << 20)  # any thread that runs a parallel operation gets a team of its own, which ends with it
    released.wait()


def _is_preempted(done: threading.Event) -> bool:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
    if done.wait(_INTERVAL_SECONDS):
        return False
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw - before > _MAX_PREEMPTIONS
