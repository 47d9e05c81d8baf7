"""The sandbox of a task's code: its own folder to write in, libraries to read, no programs and no network.

Landlock confines the forked process in place, at next to no cost. On a kernel without it, bubblewrap or Apptainer
starts a new Python for each task, in a file system that holds nothing else. The seccomp filter is the same for all.

A sandbox works if a test task in it cannot read a file outside its folder. Before Linux 6.2, `os.truncate` fails even
in the task's own folder. --no-guard changes the fingerprint, while --allow-unconfined and --libraries do not.
"""

import contextlib
import ctypes
import importlib
import mmap
import os
import shutil
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm_foundry.synthetic.agents.isolation import landlock, seccomp
from llm_foundry.synthetic.agents.isolation.libc import call, prctl

SANDBOXES = {"Landlock": None, "bubblewrap": "bwrap", "Apptainer": "apptainer"}
"""In the order in which they are tried, with their programs."""
_PR_SET_NO_NEW_PRIVS, _CAPABILITY_VERSION = 38, 0x20080522
_SEMAPHORE_BYTES = 64


@dataclass(frozen=True)
class Sandbox:
    """One of `SANDBOXES`, as found on this machine, with the paths that code may read."""

    name: str
    readable: list[str]
    program: str | None = None
    landlock_abi: int = 0

    @classmethod
    def find(cls, name: str, readable: list[str]) -> "Sandbox":
        """Look for a sandbox. Raises `OSError` if this machine lacks it."""
        if not (program := SANDBOXES[name]):
            return cls(name, readable, landlock_abi=landlock.get_abi_version())
        if not (path := shutil.which(program)):
            raise OSError(f"{program} is not on the PATH")
        return cls(name, readable, os.path.abspath(path))

    def build_command(self, folder: str, files: list[str], argv: list[str]) -> list[str]:
        """Return the command that runs `argv` in `folder`, with the variables of this process and these files too."""
        assert self.program
        env = shutil.which("env", path=os.defpath) or "env"
        shown = [path for path in [*self.readable, *files, env] if not path.startswith(("/dev/", "/sys/"))]
        argv = [env, "-i", *(f"{name}={value}" for name, value in os.environ.items()), *argv]
        if self.name == "bubblewrap":
            # The network's namespace is left alone: the filter closes the network, and many clusters forbid a new one.
            options = ["--unshare-pid", "--unshare-ipc", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"]
            options += [word for path in shown for word in ("--ro-bind", path, path)]
            options += ["--bind", folder, folder, "--chdir", folder]
            options += [word for path in ("/proc", "/dev", "/") for word in ("--remount-ro", path)]
            return [self.program, *options, *argv]
        image = _make_empty_image(Path(folder).with_name("image"), [*shown, folder, "/dev", "/proc", "/sys"])
        options = ["--containall", "--no-eval", "--no-privs", "--no-mount", "home,cwd,tmp,hostfs,bind-paths"]
        options += ["--no-init"]  # its init would have no filter, and the code could write to that one's memory
        options += [word for path in shown for word in ("--bind", f"{path}:{path}:ro")]
        options += ["--bind", folder, "--pwd", folder]
        home = f"HOME={image.parent}"  # Apptainer writes there, and the task's folder must start empty
        return [env, home, self.program, "--nocolor", "--silent", "exec", *options, str(image), *argv]

    def enter(self, folder: str) -> None:
        """Confine this process for good. It must have one thread, and be inside `command` if there is a program."""
        _adapt_standard_library()
        prctl(_PR_SET_NO_NEW_PRIVS, 1)
        if self.landlock_abi:
            landlock.restrict(folder, self.readable, self.landlock_abi)
        call("capset", ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0)), bytes(24))  # root's
        seccomp.install(seccomp.build_rules(truncation=0 < self.landlock_abi < landlock.TRUNCATION_SINCE))


def _make_empty_image(root: Path, mount_points: list[str]) -> Path:
    for path in mount_points:
        (inside := root / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        if not inside.exists():
            inside.mkdir() if os.path.isdir(path) else inside.touch()
    return root


def _adapt_standard_library() -> None:
    """Keep `shutil.copy` working without chmod, and `multiprocessing` without the shared folder /dev/shm."""
    semaphores = vars(importlib.import_module("_multiprocessing"))

    def ignore_denial(function: Callable[..., None]) -> Callable[..., None]:
        def attempt(*arguments: Any, **options: Any) -> None:
            with contextlib.suppress(PermissionError):
                function(*arguments, **options)

        return attempt

    semlock = semaphores["SemLock"]
    rebuild = semlock._rebuild  # private: a Python without it fails here, in the self-test, and not in a task
    pages: list[mmap.mmap] = []

    def make_unnamed_semaphore(kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> Any:
        pages.append(mmap.mmap(-1, _SEMAPHORE_BYTES))  # shared with the processes that are forked later
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages[-1]))
        call("sem_init", address, 1, value)
        return rebuild(address, kind, maxvalue, None)

    vars(make_unnamed_semaphore)["SEM_VALUE_MAX"] = semlock.SEM_VALUE_MAX
    semaphores["SemLock"] = make_unnamed_semaphore
    vars(shutil).update(copymode=ignore_denial(shutil.copymode), copystat=ignore_denial(shutil.copystat))
