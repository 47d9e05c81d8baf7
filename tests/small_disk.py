"""A disk that really fills: a tmpfs in a mount namespace of its own, with a process in there that runs scripts."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest

import helpers

helpers.use_this_checkout()  # also for the workers, which import this file
_UNSHARE = ["unshare", "--map-root-user", "--mount"]


@contextmanager
def small_disk(folder):
    """Give a function that calls a script while `folder` holds at most `room` bytes.

    It returns the exit code and all that was printed. A success copies the disk to `copy`.
    Each new `copy` gets an empty disk.
    """
    probe = [*_UNSHARE, "mount", "-t", "tmpfs", "tmpfs", folder]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    words = [*_UNSHARE, sys.executable, __file__, folder]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def call(script, words, room, copy):
            print(json.dumps([script, words, room, copy], default=str), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield call


def _serve(folder):
    answers, last_copy = os.fdopen(os.dup(1), "w"), None
    # What workers and native libraries print.
    with tempfile.NamedTemporaryFile("a") as console:
        for descriptor in (1, 2):
            os.dup2(console.fileno(), descriptor)
        for script, words, room, copy in map(json.loads, sys.stdin):
            options = f"size={room}" + ",remount" * (copy == last_copy)
            subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], check=True)
            last_copy, before = copy, os.path.getsize(console.name)
            try:
                code, printed = helpers.call(script, *words, workers=None)
            except BaseException:
                code, printed = None, traceback.format_exc()
            if code == 0:
                shutil.copytree(folder, copy)
            printed += Path(console.name).read_bytes()[before:].decode()
            print(json.dumps([code, printed]), file=answers, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
