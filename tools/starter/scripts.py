"""Running one script from another."""

import importlib
import shlex
import sys

from llm_foundry.shared.logs import redact


def run_script(name: str, *arguments: object) -> None:
    """Show a script's command line and run it, in this process so that the libraries load only once."""
    words = [str(argument) for argument in arguments]
    print(f"\n$ python {name}.py {redact(shlex.join(words))}", file=sys.stderr, flush=True)
    importlib.import_module(f"llm_foundry.{name.replace('/', '.')}").main(words)
