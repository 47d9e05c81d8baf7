"""Full garbage collections happen at the same steps on all ranks."""

import subprocess
import sys

from helpers import ROOT, main

# A new interpreter, since Python decides on a full collection by how many objects it has.
PROGRAM = """
import gc, runpy, sys
collect_in_step = runpy.run_path(sys.argv[1])["collect_in_step"]
gc.set_threshold(700, 10, 10)
gc.callbacks.append(lambda phase, about: phase == "stop" and about["generation"] == 2 and print(step))
with collect_in_step(int(sys.argv[2])) as collect:
    for step in range(490, 511):
        activations = [[] for _ in range(30_000)]
        collect(step, step == 505)
assert gc.get_threshold() == (700, 10, 10)
gc.callbacks.clear()
"""


def test_ranks_collect_in_full_only_at_fixed_steps_and_before_saving():
    def collected_at(ranks):
        words = [sys.executable, "-c", PROGRAM, ROOT / "distributed/training/garbage_collection.py", str(ranks)]
        return subprocess.check_output(words, text=True).split()

    assert collected_at(2) == ["500", "505"]
    assert len(collected_at(1)) > 2


if __name__ == "__main__":
    main(__file__)
