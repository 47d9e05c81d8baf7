"""Where the project is installed, and the command that installs an extra."""

import json
import shlex
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def install_command(extra: str) -> str:
    """Return the command that installs an extra. An unrelated published package has our name."""
    if (ROOT / "pyproject.toml").exists():
        return shlex.join(["pip", "install", "-e", f"{ROOT}[{extra}]"])
    from importlib.metadata import distribution

    origin = json.loads(distribution("llm-foundry").read_text("direct_url.json") or "{}")
    url = ("git+" if "vcs_info" in origin else "") + origin.get("url", "file:///path/to/your/checkout")
    url = url.replace("git+file:///", "git+file://localhost/")  # pip refuses that form without a host
    return shlex.join(["pip", "install", f"llm-foundry[{extra}] @ {url}"])
