"""The functions that an agent's code may call. A language file describes each of them to the model.

These modules are also sent to containers as source, so they import nothing else of this project.
"""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from llm_foundry.synthetic.agents.toolbox.algebra import symbolic
from llm_foundry.synthetic.agents.toolbox.files import FileTools
from llm_foundry.synthetic.agents.toolbox.web import WebTools

PACKAGES = {"files": [], "math": ["sympy"], "web": ["markdownify"]}
"""The groups of tools, and the packages that each one needs."""


def make_tools(groups: Collection[str], folder: Path, region: str, edition: str) -> dict[str, Callable[..., Any]]:
    files, web = FileTools(folder), WebTools(region, edition)
    tools: dict[str, list[Callable[..., Any]]] = {
        "files": [files.read_file, files.write_file, files.edit_file, files.list_files, files.find_files, files.grep],
        "math": [symbolic],
        "web": [web.web_search, web.visit_page, web.wikipedia],
    }
    return {tool.__name__: tool for group in tools if group in groups for tool in tools[group]}
