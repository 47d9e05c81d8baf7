"""The failures that are reported as one message, without a traceback."""

import difflib
import errno
import os
import re
from collections.abc import Iterable

# How numpy and torch report a failed write, without its cause.
_SHORT_WRITE = re.compile(r"\d+ requested and \d+ written|inline_container.*(unexpected pos|file write failed)")


class FoundryError(Exception):
    """The work could not go on, for a reason that the message gives in full."""

    exit_code = 1


class UserError(FoundryError):
    """A mistake in the command or its files. The message names the file, line or key, and the fix."""

    exit_code = 2


def make_error(message: str, exit_code: int) -> FoundryError:
    """Return an error that ends this process as another one ended."""
    error = UserError(message) if exit_code == UserError.exit_code else FoundryError(message)
    error.exit_code = exit_code
    return error


class BadChat(Exception):
    """A conversation cannot be read or encoded. The arguments are the reason to count, and what happened."""


class StoppedEarly(Exception):
    """The work was saved and stopped on request. It is no failure, but its output stays unfinished."""

    @classmethod
    def at_step(cls, step: int, reason: str) -> "StoppedEarly":
        return cls(f"Saved and stopped at step {step} for {reason}. The same command continues.")


def find_disk_full(error: BaseException | None) -> str | None:
    """Return the system's words if a full disk or quota is behind an error.

    Libraries in Rust quote its number in errors of their own.
    """
    while error is not None:
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if getattr(error, "errno", None) == code or re.search(rf"(Errno|os error) {code}\b", str(error)):
                return os.strerror(code)
        if isinstance(error, OSError | RuntimeError) and _SHORT_WRITE.search(str(error)):
            return f"{os.strerror(errno.ENOSPC)}, it seems, since a write fell short"
        error = error.__cause__ or error.__context__
    return None


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that names the nearest known word, or all of them if few and none is near."""
    by_folded = {name.casefold(): name for name in known}
    if nearest := difflib.get_close_matches(word.casefold(), by_folded, n=1):
        return f"Did you mean '{by_folded[nearest[0]]}'?"
    return f"Choose from: {', '.join(by_folded.values())}." if 0 < len(by_folded) <= 30 else ""


def first_line(error: BaseException) -> str:
    """Return the gist of a library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__
