"""One log format for the terminal and for files, with secrets removed."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llm_foundry.shared.utils.errors import FoundryError, StoppedEarly

log = logging.getLogger("llm_foundry")

_SECRET_VARIABLE = re.compile(r"(TOKEN|SECRET|PASSWORD|_KEY)$")
_URL_USER = re.compile(r"(?<=://)[^/\s]+@")
_URL_QUERY = re.compile(r"(https?://[^\s?]+\?)[^\s'\"]+")


def find_secret_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if len(value) >= 8 and _SECRET_VARIABLE.search(name)}


def redact(text: str) -> str:
    """Hide the credentials and queries of URLs, and the values of secret environment variables."""
    for value in find_secret_variables().values():
        text = text.replace(value, "***")
    return _URL_QUERY.sub(r"\1***", _URL_USER.sub("***@", text))


class _Formatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up on every call, because a progress bar replaces sys.stderr while it is drawn.
        print(self.format(record), file=sys.stderr, flush=True)


class _File(logging.FileHandler):
    """On a full disk, the work's own error is the one to show."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


def log_to_console() -> None:
    """Send the project's log to stderr. Calling it again changes nothing."""
    if not any(isinstance(handler, _Console) for handler in log.handlers):
        console = _Console(logging.INFO)
        console.setFormatter(_Formatter())
        log.addHandler(console)
        log.setLevel(logging.DEBUG)
        log.propagate = False


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Append the log to a file as well, with debug lines and the error that ends the block."""
    handler = _File(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(_Formatter())
    log.addHandler(handler)
    try:
        yield
    except BaseException as error:
        is_foreseen = isinstance(error, FoundryError | StoppedEarly)
        log.debug(f"Stopped by {type(error).__name__}: {error}", exc_info=not is_foreseen)
        raise
    finally:
        log.removeHandler(handler)
        handler.close()
