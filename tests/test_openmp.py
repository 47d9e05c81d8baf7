"""torch's CPU threads beside a busy process."""

import json
import os
import subprocess
import sys

from helpers import ROOT, main

# libgomp's own count of its threads is not public, so the process's threads are counted.
PROGRAM = """
import json, os, runpy, subprocess, sys, time
runpy.run_path(sys.argv[1])
import torch
from llm_foundry.shared.scheduler.environment import count_cpus
from llm_foundry.shared.training.openmp import spin_only_when_idle

def threads():
    return len(os.listdir("/proc/self/task"))

torch.set_num_threads(2)
values = torch.rand(1 << 20)
alone, before, deadline = values.sum().item(), threads(), time.monotonic() + 60
busy = [subprocess.Popen(["yes"], stdout=subprocess.DEVNULL) for _ in os.sched_getaffinity(0)]
with spin_only_when_idle():
    sums = set()
    while threads() <= before + count_cpus() and time.monotonic() < deadline:
        sums.add(values.sum().item())
    beside = threads()
    sums.add(values.sum().item())
    for process in busy:
        process.kill()
    while threads() > before + 1 and time.monotonic() < deadline:
        time.sleep(0.1)
    afterwards = threads()
print(json.dumps([beside - before > count_cpus(), afterwards - before, sums == {alone}, torch.get_num_threads()]))
"""


def test_spare_threads_are_parked_only_while_the_process_is_preempted_and_sums_stay_the_same():
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "MKL_"))}
    words = [sys.executable, "-c", PROGRAM, ROOT / "shared/checkout.py"]
    printed = subprocess.check_output(words, env=environment | {"CUDA_VISIBLE_DEVICES": ""})
    assert json.loads(printed) == [True, 1, True, 2]  # the one is the watcher


if __name__ == "__main__":
    main(__file__)
