"""The failures that are reported as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class FoundryError(Exception):
    """The work could not go on, for a reason that the message gives in full."""

    exit_code = 1


class UserError(FoundryError):
    """A mistake in the command or its files. The message names the file, line or key, and the fix."""

    exit_code = 2


def error_with_code(message: str, exit_code: int) -> FoundryError:
    """Return an error that ends this process as another one ended."""
    error = UserError(message) if exit_code == UserError.exit_code else FoundryError(message)
    error.exit_code = exit_code
    return error


class StoppedEarly(Exception):
    """The work was saved and stopped on request. It is no failure, but its output stays unfinished."""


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
