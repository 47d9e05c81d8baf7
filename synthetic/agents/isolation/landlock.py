"""Landlock, with which a process gives up files for itself and its children. Linux has it since 5.13.

Each version of its ABI can forbid more. What a version leaves open, such as chmod, is closed in seccomp.py.
The numbers are those of linux/landlock.h.
"""

import contextlib
import os
import stat
import struct

from llm_foundry.synthetic.agents.isolation.libc import call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _MAKE_CHAR, _MAKE_BLOCK = (1 << bit for bit in (0, 1, 2, 3, 6, 11))
_RIGHTS_IN_ABI = {1: 13, 2: 14, 3: 15}  # 2 lets files move between folders, and 3 adds truncation
_SCOPE_SIGNAL, _SCOPES_SINCE = 2, 6
TRUNCATION_SINCE = 3


def get_abi_version() -> int:
    """Return the kernel's version of Landlock. Raises `OSError` if it has none, or has it turned off."""
    return call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)


def restrict(folder: str, readable: list[str], version: int) -> None:
    """Confine this process: only `folder` can be written to, and only it and `readable` can be read."""
    handled = (1 << _RIGHTS_IN_ABI[min(version, max(_RIGHTS_IN_ABI))]) - 1
    attributes = struct.pack("QQQ", handled, 0, _SCOPE_SIGNAL if version >= _SCOPES_SINCE else 0)
    ruleset = call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)

    def allow(path: str, rights: int) -> int:
        opened = os.open(path, os.O_PATH)
        if not stat.S_ISDIR(os.fstat(opened).st_mode):
            rights &= ~_READ_DIR
        call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, opened), 0)
        return opened

    os.close(allow(folder, handled & ~(_EXECUTE | _MAKE_CHAR | _MAKE_BLOCK)))
    os.close(allow(os.devnull, _READ_FILE | _WRITE_FILE))
    for path in readable:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            os.close(allow(path, _READ_FILE | _READ_DIR))
    for path in ("/proc/self", "/proc/cpuinfo", "/proc/meminfo", "/proc/stat"):
        allow(path, _READ_FILE | _READ_DIR)  # it stays open, since /proc forgets an unused inode, and the rule with it
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
