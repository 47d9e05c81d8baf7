"""Make `llm_foundry` mean the checkout that holds this file, whatever is installed.

Every script that is run by path runs this file before its first import from the project.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

_spec = ModuleSpec("llm_foundry", loader=None, is_package=True)
_spec.submodule_search_locations = [str(Path(__file__).resolve().parents[1])]
sys.modules["llm_foundry"] = module_from_spec(_spec)
