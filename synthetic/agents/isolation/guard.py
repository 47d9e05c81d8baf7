"""Stops the accidents of generated code: a `pip install`, a download, a file read or removed outside its folder.

It is an audit hook, so it sees what goes through Python's own functions. Code that means to get past it can.
"""

import os
import sys
from pathlib import Path
from typing import Any

from llm_foundry.synthetic.agents.toolbox.web import is_public

_SYSTEM = ("/usr", "/lib", "/lib64", "/etc", "/sys", "/proc/self", "/proc/cpuinfo", "/proc/meminfo", "/dev/urandom")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LISTS = {"os.listdir", "os.scandir"}
_CHANGES = {"os.chmod", "os.chown", "os.mkdir", "os.remove", "os.rmdir", "os.truncate", "os.utime", "shutil.rmtree"}
_MOVES = {"os.link", "os.rename", "os.symlink"}
_PROGRAMS = {"os.exec", "os.posix_spawn", "os.system", "subprocess.Popen"}
_LOOKUPS = {"socket.getaddrinfo", "socket.gethostbyaddr", "socket.gethostbyname", "socket.getnameinfo"}
_SENDS = {"socket.bind", "socket.connect", "socket.sendto"}


def install_guard(folder: Path, web: bool) -> None:
    """It lasts as long as the process."""
    writable = _folders(str(folder), os.devnull)
    readable = writable + _folders(*_SYSTEM, sys.prefix, sys.base_prefix, *sys.path)

    def check_path(path: Any, allowed: tuple[str, ...]) -> None:
        if not isinstance(path, int) and not _folders(name := os.fsdecode(path or "."))[0].startswith(allowed):
            raise PermissionError(f"{name} is outside the working folder")

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            check_path(arguments[0], writable if arguments[2] & _WRITING else readable)
        elif event in _LISTS:
            check_path(arguments[0], readable)
        elif event in _CHANGES or event in _MOVES:
            for path in arguments[: 2 if event in _MOVES else 1]:
                check_path(path, writable)
        elif event in _PROGRAMS:
            raise PermissionError("other programs cannot be started")
        elif event in _LOOKUPS or event in _SENDS:
            if not web:
                raise PermissionError("there is no network")
            if event in _SENDS and not (isinstance(arguments[1], tuple) and is_public(arguments[1][0])):
                raise PermissionError(f"{arguments[1]} is not a public address")

    sys.addaudithook(check)


def _folders(*paths: str) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.realpath(path), "") for path in paths)
