"""Starting a trainer in a process of its own, under the Python of its environment."""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from llm_foundry.shared.cli import Args, Parser
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.tools.benchmarks.measure import measure_peak_memory

MODULES = {"ours": "ours", "Trainer": "hf_trainer", "torchtitan": "titan", "OLMo-core": "olmo"}
FLAGS = {"torchtitan": "--torchtitan-python", "OLMo-core": "--olmo-core-python"}
_START = f"""
import pathlib, runpy, sys
runpy.run_path({str(ROOT / "shared/checkout.py")!r})
from llm_foundry.tools.benchmarks.peers.workload import measure
measure(sys.argv[1], pathlib.Path(sys.argv[2]))
"""


def _find_program(name: str) -> str:
    if not (path := shutil.which(os.path.expanduser(name))):
        raise UserError(f"{name} is no program. Give the environment's bin/python.")
    return os.path.abspath(path)  # with its link resolved, it would leave its environment


def add_python_flags(parser: Parser) -> None:
    for name, flag in FLAGS.items():
        parser.add_argument(flag, metavar="PYTHON", help=f"that of an environment with {name}")


def get_pythons(args: Args) -> dict[str, str]:
    """Return the Python of each peer that was given one."""
    given = {name: getattr(args, flag[2:].replace("-", "_")) for name, flag in FLAGS.items()}
    return {name: _find_program(python) for name, python in given.items() if python}


def run_trainer(name: str, folder: Path, parameters: int, python: str = sys.executable) -> dict[str, Any]:
    """Train the workload that is saved in a folder, and return the figures. It must train this many parameters."""
    memory = measure_peak_memory(["-c", _START, MODULES[name], folder], python, name)
    found: dict[str, Any] = json.loads((folder / f"{MODULES[name]}.json").read_text())
    if found["parameters"] != parameters:
        raise FoundryError(f"{name} trained {found['parameters']:,} parameters in place of {parameters:,}.")
    return found | {"peak_mebibytes": memory}
