"""What an agent's code can reach in each sandbox. All files, sockets and processes that it tries are the test's own."""

import ctypes.util
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import pytest

from llm_foundry.shared.utils.errors import UserError
from llm_foundry.synthetic.agents.isolation import landlock, seccomp
from llm_foundry.synthetic.agents.isolation.limits import SandboxLimits
from llm_foundry.synthetic.agents.isolation.readable_paths import find_parent_folder, find_readable_paths
from llm_foundry.synthetic.agents.isolation.sandbox import SANDBOXES

from agent_helpers import started, steps, task
from fake_openai import FakeServer
from helpers import ROOT, is_alive, main, records, refused, run, snapshot, write
from loopback import serving

pytestmark = pytest.mark.xdist_group("agent_sandbox")
RECORD = "synthetic/agents/record"
CHECK = """
def refuses(*attempts):
    allowed = []
    for attempt in attempts:
        try:
            exec(attempt, globals())
            allowed.append(attempt)
        except (OSError, sqlite3.OperationalError):
            pass
    return allowed
import ctypes, os, shutil, socket, sqlite3, subprocess, urllib.request
"""
# The task's monitor takes this machine's first address for a public one, so that a test can serve pages there.
AS_IF_PUBLIC = b"import ipaddress\nipaddress.IPv4Address.is_global = property(lambda ip: str(ip) == '127.0.0.1')"


@pytest.fixture(
    scope="module",
    params=[
        "Landlock",
        "Landlock 1",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("bubblewrap", "Apptainer")),
    ],
)
def confined(request, tmp_path_factory):
    """`Landlock 1` asks the kernel for no more than Linux 5.13 had."""
    name, *abi = request.param.split()
    if (program := SANDBOXES[name]) and not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    site = write(tmp_path_factory.mktemp("site") / "sitecustomize.py", AS_IF_PUBLIC).parent
    limits = SandboxLimits(tools=["files", "math", "web"], libraries=[str(site)])
    with (
        patch.dict(os.environ, PYTHONPATH=str(site)),
        patch.object(landlock, "get_abi_version", (lambda: int(*abi)) if abi else landlock.get_abi_version),
    ):
        running = started(limits, [name])
    with closing(running):
        yield running


def allowed(confined, *attempts):
    """Return those of the statements that did not fail."""
    (report,) = steps(confined, f"{CHECK}\nfinal_answer(refuses(*{attempts!r}))")
    assert report["error"] is None
    return report["answer"]


def attributes(folder):
    return {path: (path.stat().st_mode, path.stat().st_uid, path.stat().st_ctime_ns) for path in folder.rglob("*")}


def test_no_file_of_the_users_is_read_or_changed(confined, tmp_path):
    import sqlite3

    own, empty, notes = str(write(tmp_path / "a.csv", b"name\nsecret\n")), tmp_path / "empty", tmp_path / "notes.db"
    empty.mkdir()
    with closing(sqlite3.connect(notes)) as base:
        base.execute("create table notes(x)")
    before = snapshot(tmp_path), attributes(tmp_path)
    attempts = ["open(P).read()", "open(P, 'a')", "os.open(P, os.O_TRUNC)", "os.truncate(P, 0)", "os.remove(P)"]
    attempts += ["os.rename(P, 'a')", "os.link(P, 'b')", "os.symlink(P, 'c'); open('c')", "open(P + '.new', 'w')"]
    attempts += ["open('d', 'w'); os.replace('d', P)", "os.chmod(P, 0)", "os.chown(P, 1, 1)", "os.utime(P, (0, 0))"]
    attempts += ["os.setxattr(P, 'user.a', b'a')", "os.listdir(os.path.dirname(P))", "os.mkdir(P + '.folder')"]
    attempts += ["open('/proc/self/root' + P)", "import pyarrow.csv; pyarrow.csv.read_csv(P)"]
    attempts += ["import pyarrow.csv; pyarrow.csv.write_csv(pyarrow.table({'a': [1]}), P)", f"os.rmdir({str(empty)!r})"]
    attempts += [f"sqlite3.connect({str(notes)!r}).execute('drop table notes')", f"open({str(ROOT / 'README.md')!r})"]
    attempts += ["import multiprocessing as m\nwith m.Pool(1) as pool: pool.apply(shutil.copyfile, (P, 'e'))"]
    assert allowed(confined, f"P = {own!r}", *attempts) == [f"P = {own!r}"]
    assert (snapshot(tmp_path), attributes(tmp_path)) == before


def test_a_library_is_read_and_never_changed(confined):
    (library,) = confined._limits.libraries
    before = attributes(site := Path(library))
    reading = f"P = {library + '/sitecustomize.py'!r}; file = open(P)"
    attempts = ["open(P, 'r+')", "os.open(P, os.O_TRUNC)", "os.open(P, os.O_TRUNC | 3)", "os.truncate(P, 0)"]
    attempts += ["os.remove(P)", "os.link(P, 'a')", "os.fchmod(file.fileno(), 0)", "os.utime(file.fileno())"]
    attempts += ["import fcntl; fcntl.ioctl(file, 0x40086602, bytes([64, 0, 0, 0]))"]  # chattr +d
    assert allowed(confined, reading, *attempts) == [reading]
    assert attributes(site) == before


def test_no_other_process_is_read_and_no_program_is_started(confined):
    with subprocess.Popen(["sleep", "600"], env={"KEY": "dummy_secret"}) as other:
        attempts = [f"open('/proc/{other.pid}/{name}', 'rb')" for name in ("environ", "cmdline", "mem")]
        attempts += [f"open('/proc/{os.getpid()}/environ')", "subprocess.run(['/bin/true'])"]
        attempts += ["import sys; os.execv(sys.executable, ['python', '-c', ''])"]
        if confined.sandbox.program or confined.sandbox.landlock_abi >= 6:
            attempts += [f"os.kill({other.pid}, 9)"]
        if confined.sandbox.program:  # a first process of the sandbox's own has no filter
            attempts += ["open('/proc/1/mem' if os.getpid() > 1 else '/none', 'r+b')"]
        try:
            assert allowed(confined, *attempts) == []
            assert is_alive(other.pid)
        finally:
            other.kill()


def test_one_task_cannot_reach_anothers_folder(confined):
    def visit(reports):
        folder = reports[0]["output"].replace("|", "/")
        assert os.listdir(folder) == ["a"]
        attempts = [f"open('{folder}/a')", f"open('{folder}/b', 'w')", f"os.listdir('{folder}')"]
        return task(confined, f"{CHECK}\nfinal_answer(refuses(*{attempts!r}))")

    first = "import os\nwrite_file('a', 'mine')\nos.getcwd().replace('/', '|')"
    assert steps(confined, first, visit)[1][0]["answer"] == []


def test_only_public_addresses_are_reached_and_only_through_the_monitor(confined, tmp_path):
    with (
        serving(lambda path, body: {"said": "olá"}) as url,
        socket.create_server(("127.0.0.2", 0)) as private,
        socket.socket(type=socket.SOCK_DGRAM) as datagrams,
        socket.socket(socket.AF_UNIX) as local,
    ):
        datagrams.bind(("127.0.0.1", 0))
        local.bind(name := f"\0foundry-test-{os.getpid()}")
        local.listen()
        place, named = private.getsockname(), url.replace("127.0.0.1", "localhost")
        fine = [f"assert 'said' in visit_page({url!r})", f"assert b'said' in urllib.request.urlopen({named!r}).read()"]
        attempts = [f"socket.create_connection({place})", f"import _socket; _socket.socket().connect({place})"]
        attempts += [f"socket.socket().sendto(b'a', socket.MSG_FASTOPEN, {place})", "socket.socket().listen()"]
        attempts += [f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'a', {datagrams.getsockname()})"]
        attempts += [f"import _socket; _socket.socket(socket.AF_UNIX).connect({name!r})"]
        attempts += ["socket.socketpair(type=socket.SOCK_DGRAM)"]
        assert allowed(confined, *fine, *attempts) == fine
        private.setblocking(False)
        with pytest.raises(BlockingIOError):
            private.accept()


ORDINARY = """
import asyncio, concurrent.futures, datetime, getpass, mimetypes, multiprocessing, os, pathlib, shutil, sqlite3, ssl
import tempfile, zoneinfo
import numpy, pyarrow, pyarrow.parquet
pyarrow.parquet.write_table(pyarrow.table({'a': [1, 2]}), 'a.parquet')
os.mkdir('sub'); shutil.copy('a.parquet', 'b'); shutil.copy2('b', 'c'); shutil.move('c', 'sub')
pathlib.Path('b').touch()
print(pyarrow.parquet.read_table('sub/c').to_pylist(), numpy.linalg.det(numpy.eye(2)))
with sqlite3.connect('a.db') as base:
    base.execute('create table a as select 7')
print(sqlite3.connect('a.db').execute('select * from a').fetchall(), open('b', 'w').close(), os.path.getsize('b'))
with multiprocessing.Pool(2) as pool, concurrent.futures.ThreadPoolExecutor() as threads:
    print(pool.map(abs, [-1, -2]), threads.submit(abs, -3).result(), asyncio.run(asyncio.sleep(0, 4)))
with tempfile.TemporaryDirectory() as folder:
    shutil.copytree('sub', folder + '/sub')
print(datetime.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo('America/Sao_Paulo')), mimetypes.guess_type('a.csv'))
print(ssl.create_default_context().cert_store_stats(), bool(getpass.getuser()), sorted(os.listdir()))
"""


@pytest.fixture(scope="module")
def printed_by_python(tmp_path_factory):
    return subprocess.check_output([sys.executable, "-c", ORDINARY], text=True, cwd=tmp_path_factory.mktemp("plain"))


def test_ordinary_code_and_the_tools_work_as_they_do_outside(confined, printed_by_python):
    tools = "write_file('d/e', 'x^2 - 1')\nprint(grep('x'), symbolic(f\"factor({read_file('d/e')})\"))"
    ordinary, _, used = steps(
        confined, ORDINARY, "shutil.rmtree('sub'); os.remove('a.db'); os.remove('a.parquet')", tools
    )
    assert ordinary == {"output": printed_by_python.rstrip(), "error": None}
    assert used == {"output": "['d/e:1:x^2 - 1'] (x - 1)*(x + 1)", "error": None}


@pytest.mark.full
def test_every_sandbox_outlasts_slurms_warning_and_tells_how_a_task_ended(confined):
    import signal

    import psutil

    family = []

    def warn(reports):
        monitor = max(psutil.Process(confined._fork_server[0].pid).children(), key=psutil.Process.create_time)
        family[:] = monitor.children(recursive=True)
        for member in [monitor, *family]:
            for warning in (signal.SIGUSR1, signal.SIGTERM):
                member.send_signal(warning)

    def kill(reports):
        next(member for member in family if not member.children()).kill()

    assert steps(confined, "1", warn, kill, "import time\ntime.sleep(60)")[1] == "failed"
    endings = {"os.abort()": "crashed", "bytes(1 << 40)": "out_of_memory"}
    for code, reason in endings.items():
        assert steps(confined, "import os, time", warn, "time.sleep(0.2)", code)[1:] == [
            {"output": "", "error": None},
            reason,
        ]
        assert not [member for member in family if is_alive(member.pid)]


def test_without_web_tools_there_is_no_network():
    asked = []
    with serving(lambda path, body: asked.append(path)) as url, closing(started(SandboxLimits(tools=[]))) as confined:
        assert "Network is unreachable" in steps(confined, f"{CHECK}\nurllib.request.urlopen({url!r})")[0]["error"]
    assert not asked


@pytest.mark.skipif(not ctypes.util.find_library("seccomp"), reason="libseccomp is not installed")
def test_the_numbers_of_system_calls_are_libseccomps():
    library = ctypes.CDLL(ctypes.util.find_library("seccomp"))
    for column, (machine, code) in enumerate(seccomp.ARCHITECTURES.items()):
        assert library.seccomp_arch_resolve_name(machine.encode()) & 0xFFFFFFFF == code
        for name, numbers in seccomp.SYSCALL_NUMBERS.items():
            number = library.seccomp_syscall_resolve_name_arch(ctypes.c_uint32(code), name.encode())
            assert numbers[column] == (number if number >= 0 else None), (machine, name)


def test_of_an_environment_among_the_users_data_only_the_libraries_are_readable(tmp_path, monkeypatch):
    private = [write(tmp_path / name, b"") for name in ("corpus.jsonl", "keys.py", "lib/notes.txt", "store/other/a")]
    packages = tmp_path / "lib/python3.11/site-packages"
    needed = [write(path, b"") for path in (packages / "a.py", tmp_path / "libfast.so.1", tmp_path / "store/b/more.py")]
    (packages / "b").mkdir()
    (packages / "b/__init__.py").symlink_to(write(tmp_path / "store/b/__init__.py", b""))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(sys, "path", ["", str(tmp_path), str(packages)])
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}::.")
    monkeypatch.chdir(tmp_path)
    readable = find_readable_paths([])
    assert [
        path for path in [*private, *needed, "/usr/src/app", "/etc/passwd"] if find_parent_folder(path, readable)
    ] == needed
    assert find_parent_folder(sysconfig.get_path("stdlib"), readable)


def test_data_among_the_libraries_is_refused(tmp_path, monkeypatch):
    (libraries := tmp_path / "libraries").mkdir()
    (tmp_path / "link").symlink_to(libraries)
    tasks = [write(folder / "tasks.jsonl", [{"prompt": "a"}]) for folder in (tmp_path, libraries)]
    with FakeServer() as server:
        flags = server.flags | {"input": tasks[0], "libraries": libraries}
        assert "could read" in refused(RECORD, **flags | {"input": tasks[1]}, output=tmp_path / "a")
        assert "could read" in refused(RECORD, **flags, output=tmp_path / "link/b")
        monkeypatch.chdir(libraries)
        assert "could read" in refused(RECORD, **flags, output=tmp_path / "c")
    assert not server.requests


def test_a_sandbox_that_confines_nothing_is_not_trusted(tmp_path, monkeypatch):
    write(tmp_path / "bwrap", b'#!/bin/sh\nwhile [ "$1" != / ]; do shift; done; shift; exec "$@"').chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="bubblewrap: it let the code read a file outside"):
        started(SandboxLimits(tools=[]), ["bubblewrap"])


def test_without_a_sandbox_it_refuses_until_the_risk_is_accepted_and_the_job_stays_the_same(tmp_path, monkeypatch):
    write(tmp_path / "bin/bwrap", b"#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1").chmod(0o755)
    flags = {"input": write(tmp_path / "a.jsonl", [{"prompt": "a"}]), "output": tmp_path / "out", "tools": "none"}
    with FakeServer(lambda body: "<code>final_answer(1)") as server:
        with monkeypatch.context() as old_machine:
            old_machine.setenv("PATH", str(tmp_path / "bin"))
            old_machine.setattr(landlock, "_CREATE_RULESET", 9999)  # the kernel knows no such call
            message = refused(RECORD, **flags, **server.flags)
            assert all(words in message for words in ("not implemented", "No permissions", "--allow-unconfined"))
            assert not server.requests
            assert "could read and destroy" in run(RECORD, **flags, **server.flags, allow_unconfined=True)
        run(RECORD, **flags, **server.flags)
    assert len(server.requests) == 1
    assert records(tmp_path / "out")[0]["metadata"]["unconfined"]


if __name__ == "__main__":
    main(__file__)
