"""A seccomp filter for what no rule on paths covers: programs, sockets, files' attributes and the user's keyring.

A filter sees a system call's numbers and never its paths, so these calls fail in the task's own folder too.
"""

import ctypes
import errno
import os
import platform
import socket
import struct
from typing import NamedTuple

from llm_foundry.synthetic.agents.isolation.libc import prctl

ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
"""With their AUDIT_ARCH values."""
# fmt: off
SYSCALL_NUMBERS: dict[str, tuple[int, int | None]] = {  # in the order of MACHINES
    "execve": (59, 221), "execveat": (322, 281), "ptrace": (101, 117), "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271), "kill": (62, 129), "prlimit64": (302, 261), "ioctl": (16, 29),
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53),
    "chown": (92, None), "fchown": (93, 55), "lchown": (94, None), "fchownat": (260, 54),
    "utime": (132, None), "utimes": (235, None), "futimesat": (261, None), "utimensat": (280, 88),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7), "getxattr": (191, 8), "lgetxattr": (192, 9),
    "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16),
    "truncate": (76, 45), "open": (2, None), "openat": (257, 56),
    "inotify_add_watch": (254, 27), "fanotify_mark": (301, 263),
    "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219),
    "shmget": (29, 194), "shmat": (30, 196), "shmctl": (31, 195), "semget": (64, 190), "semop": (65, 193),
    "semctl": (66, 191), "semtimedop": (220, 192), "msgget": (68, 186), "msgsnd": (69, 189), "msgrcv": (70, 188),
    "msgctl": (71, 187), "mq_open": (240, 180), "mq_unlink": (241, 181),
    "socket": (41, 198), "socketpair": (53, 199), "connect": (42, 203), "bind": (49, 200), "listen": (50, 201),
    "sendto": (44, 206), "sendmsg": (46, 211), "sendmmsg": (307, 269),
}
# fmt: on
_NETWORK = ("connect", "bind", "listen")
# Every later call is answered as Linux 5.0 would, and libraries fall back. So io_uring, fchmodat2 and whatever a future
# kernel adds cannot get past the rules.
_FIRST_NEW_CALL = 424
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _MACHINE, _ARGUMENTS = 0, 4, 16  # offsets in struct seccomp_data
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_PR_SET_SECCOMP, _MODE_FILTER = 22, 2
_ALL_BITS, _SOCKET_KIND, _MSG_FASTOPEN = 0xFFFFFFFF, 0xF, 0x20000000

_Instruction = tuple[int, int, int, int]  # the operation, how far to jump if true and if false, and the operand


class ArgCheck(NamedTuple):
    """A comparison of a system call's masked argument with a value."""

    argument: int
    equal: bool
    value: int
    mask: int = _ALL_BITS


class SyscallRule(NamedTuple):
    """A rule of the filter: the call fails with `error` if all checks hold."""

    call: str
    error: int
    checks: tuple[ArgCheck, ...] = ()


def build_rules(truncation: bool) -> list[SyscallRule]:
    """Return the filter's rules. `truncation` forbids that too, as Landlock cannot before its ABI 3."""
    not_tcp, fast_open = ArgCheck(1, False, socket.SOCK_STREAM, _SOCKET_KIND), (True, _MSG_FASTOPEN, _MSG_FASTOPEN)
    # A TCP socket may be made, since network.py can connect it. MSG_FASTOPEN would do so without a call of connect.
    conditional = [
        SyscallRule("socket", errno.EACCES, (ArgCheck(0, False, socket.AF_INET), ArgCheck(0, False, socket.AF_INET6))),
        SyscallRule("socket", errno.EACCES, (not_tcp,)),
        SyscallRule("socket", errno.EACCES, (ArgCheck(2, False, 0), ArgCheck(2, False, socket.IPPROTO_TCP))),
        SyscallRule("socketpair", errno.EACCES, (not_tcp,)),  # one of datagrams can send to any address
        SyscallRule("sendto", errno.ENETUNREACH, (ArgCheck(3, *fast_open),)),
        SyscallRule("sendmsg", errno.ENETUNREACH, (ArgCheck(2, *fast_open),)),
        SyscallRule("sendmmsg", errno.ENETUNREACH, (ArgCheck(3, *fast_open),)),
        SyscallRule("ioctl", errno.ENOTTY, (ArgCheck(1, False, ord("T") << 8, 0xFFFFFF00),)),  # all but streams' own
        SyscallRule("kill", errno.EPERM, (ArgCheck(0, True, _ALL_BITS),)),  # -1 is every process of the user's
        SyscallRule("prlimit64", errno.EPERM, (ArgCheck(0, False, 0),)),
    ]
    conditional_calls = {rule.call for rule in conditional} | {"truncate", "open", "openat"}
    codes = {name: errno.ENETUNREACH if name in _NETWORK else errno.EPERM for name in SYSCALL_NUMBERS}
    unconditional = [SyscallRule(name, code) for name, code in codes.items()]
    unconditional = [rule for rule in unconditional if rule.call not in conditional_calls]
    if truncation:  # O_TRUNC also empties a file that is not opened for writing
        unconditional.append(SyscallRule("truncate", errno.EACCES))
        for name, flags in (("open", 1), ("openat", 2)):
            for mode in (os.O_RDONLY, os.O_ACCMODE):
                check = ArgCheck(flags, True, mode | os.O_TRUNC, os.O_ACCMODE | os.O_TRUNC)
                conditional.append(SyscallRule(name, errno.EACCES, (check,)))
    return unconditional + conditional


def install(forbidden: list[SyscallRule]) -> None:
    """Install the filter, for this thread and all that it starts."""
    if (machine := platform.machine()) not in ARCHITECTURES:
        raise OSError(f"there is no seccomp filter for {machine}")
    unknown = (_RETURN, 0, 0, _FAIL | errno.ENOSYS)
    program = [(_LOAD, 0, 0, _MACHINE), (_IF_EQUAL, 1, 0, ARCHITECTURES[machine]), unknown]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _FIRST_NEW_CALL), unknown]
    for rule in forbidden:
        if (number := SYSCALL_NUMBERS[rule.call][list(ARCHITECTURES).index(machine)]) is not None:
            program += _compile_rule(rule, number)
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    prctl(_PR_SET_SECCOMP, _MODE_FILTER, struct.pack("HP", len(program), ctypes.addressof(code)))


def _compile_rule(rule: SyscallRule, number: int) -> list[_Instruction]:
    """Return a rule as BPF. It is built from its end, so that a failed check can jump past the rest."""
    rest = [(_RETURN, 0, 0, _FAIL | rule.error)]
    for check in rule.checks:
        jump = (_IF_EQUAL, 0, len(rest), check.value) if check.equal else (_IF_EQUAL, len(rest), 0, check.value)
        rest = [(_LOAD, 0, 0, _ARGUMENTS + 8 * check.argument), (_AND, 0, 0, check.mask), jump, *rest]
    return [(_LOAD, 0, 0, _NUMBER), (_IF_EQUAL, 0, len(rest), number), *rest]
