"""Runs an agent's code as Python itself does, one step after the other, like the cells of a notebook.

smolagents' own interpreter walks the syntax tree and departs from Python in places, so a trace made with it can teach
results that are false. This module is also sent to containers as source, and imports only the toolbox.
"""

import ast
import contextlib
import importlib
import io
import linecache
import math
import numbers
import os
import random
import sys
import tempfile
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from llm_foundry.synthetic.agents.toolbox import make_tools

MAX_ANSWER_CHARS = 100_000
_MAX_DEPTH = 20


class _FinalAnswer(BaseException):
    """Ends the step in which `final_answer` is called."""


class Interpreter:
    """Runs the steps of one task in the current folder, and keeps their variables."""

    def __init__(self, tools: list[str], region: str, edition: str, max_chars: int, seed: str) -> None:
        self._folder, self._max_chars, self._steps = os.getcwd(), max_chars, 0
        self._answers: list[Any] = []
        # One file for all steps, because a logger or a thread may keep the stream of an earlier one.
        self._output_file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._stream = io.TextIOWrapper(self._output_file, "utf-8", "backslashreplace", write_through=True)
        self._main = sys.modules["__main__"] = types.ModuleType("__main__")  # pickle looks for the code's classes there
        vars(self._main).update(make_tools(tools, Path(self._folder), region, edition))
        vars(self._main).update(final_answer=self._final_answer, __answered__=_FinalAnswer)
        self._libraries = sorted((f"{path}/" for path in sys.path if "python" in path), key=len, reverse=True)
        sys.path.insert(0, self._folder)
        random.seed(seed)  # a task that is continued must see what it saw before, or its replies are paid for again

    def run(self, code: str) -> dict[str, Any]:
        """Return the step's `output` and `error`, and its `answer` if it gave one. Raises `MemoryError`."""
        error, pid = None, os.getpid()
        with self._capture_output():
            try:
                self._execute(code)
            except MemoryError:
                raise
            except BaseException as raised:
                error = self._format_traceback(raised)
        if os.getpid() != pid:  # the code forked, and one process only may report
            os._exit(0)
        if self._answers:
            return {"output": self._read_output(), "error": None, "answer": self._answers[0]}
        return {"output": self._read_output(), "error": error}

    def _final_answer(self, answer: Any) -> NoReturn:
        if len(str(plain := _to_json(answer))) > MAX_ANSWER_CHARS:
            raise ValueError(f"the answer is longer than {MAX_ANSWER_CHARS} characters")
        self._answers.append(plain)
        raise _FinalAnswer

    def _execute(self, code: str) -> None:
        self._steps += 1
        name = f"<step {self._steps}>"
        linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
        importlib.invalidate_caches()  # an earlier step may have written a module
        tree = ast.parse(code, name)
        _let_answers_through(tree)
        last = tree.body[-1] if tree.body else None
        shown = None
        if isinstance(last, ast.Expr):
            tree.body.pop()
            shown = compile(ast.Expression(last.value), name, "eval")
        exec(compile(tree, name, "exec"), vars(self._main))
        if shown and (value := eval(shown, vars(self._main))) is not None:
            print(value)

    @contextlib.contextmanager
    def _capture_output(self) -> Iterator[None]:
        """Catch what Python prints, and what C code and other programs do."""
        self._output_file.seek(0)
        self._output_file.truncate()
        saved = {number: os.dup(number) for number in (1, 2)}
        for number in saved:
            os.dup2(self._output_file.fileno(), number)
        try:
            with contextlib.redirect_stdout(self._stream), contextlib.redirect_stderr(self._stream):
                yield
        finally:
            for number, copy in saved.items():
                os.dup2(copy, number)
                os.close(copy)

    def _read_output(self) -> str:
        file, enough = self._output_file.fileno(), 4 * self._max_chars  # a character has up to four bytes
        size = os.fstat(file).st_size
        start = os.pread(file, enough, 0)
        end = os.pread(file, enough, max(len(start), size - enough))
        return self._sanitize((start + end).decode(errors="replace"))

    def _format_traceback(self, error: BaseException) -> str:
        """Return a traceback of the agent's own lines. The others would put this machine's paths into the trace."""
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith("<step ")]
        places = [f'  File "{frame.filename}", line {frame.lineno}\n    {frame.line}\n' for frame in frames[-5:]]
        return self._sanitize("".join(places + traceback.format_exception_only(error)))

    def _sanitize(self, text: str) -> str:
        text = _escape_surrogates(text).replace(self._folder, ".").rstrip()  # the folder's name is new in each run
        for library in self._libraries:  # warnings name them
            text = text.replace(library, "")
        half = self._max_chars // 2
        return text if len(text) <= self._max_chars else f"{text[:half]}\n[…]\n{text[-half:]}"


def _let_answers_through(tree: ast.Module) -> None:
    """Put `except __answered__: raise` first in every `try`, so that a bare `except:` cannot swallow the answer."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Try) and node.handlers:
            node.handlers.insert(0, ast.ExceptHandler(ast.Name("__answered__", ast.Load()), None, [ast.Raise()]))
    ast.fix_missing_locations(tree)


def _to_json(value: Any, depth: int = 0) -> Any:
    """Return an answer as JSON data. A number stays one, since 1.234 as text is another number in some languages."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
        return [_to_json(item, depth + 1) for item in value]
    if isinstance(value, dict) and depth < _MAX_DEPTH:
        return {_escape_surrogates(str(key)): _to_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, numbers.Integral) and abs(int(value)) < 2**63:  # readers of JSON round a larger one
        return int(value)
    if isinstance(value, numbers.Number) and not isinstance(value, numbers.Rational | complex):
        number = float(value)  # type: ignore[arg-type]
        return number if math.isfinite(number) else str(value)
    return _escape_surrogates(str(value))


def _escape_surrogates(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
