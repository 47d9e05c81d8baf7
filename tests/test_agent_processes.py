"""A task's process: what its code computes, what it can reach, and how it ends."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import pytest

from llm_foundry.shared.utils.errors import FoundryError
from llm_foundry.synthetic.agents.isolation.limits import CONTAINERS, SandboxLimits

from agent_helpers import started, steps, task
from helpers import is_alive, main, write
from loopback import serving

pytestmark = pytest.mark.xdist_group("agent_processes")


@pytest.fixture(scope="module")
def guarded():
    secrets = {"HF_TOKEN": "dummy_secret", "DATABASE_URL": "dummy_secret"}
    with (
        patch.dict(os.environ, secrets),
        closing(started(SandboxLimits(step_timeout=60, task_memory=512))) as processes,
    ):
        yield processes


@pytest.fixture(scope="module")
def hasty():
    with closing(started(SandboxLimits(tools=[], step_timeout=2, guard=False))) as processes:
        yield processes


PROGRAMS = [
    "for n in (1, 2):\n    if n == 2: break\nelse:\n    print('never')\nwhile False: pass\nelse: print('else')",
    "def f():\n    for n in range(3):\n        print('made', n)\n        yield n\nprint(next(f()))",
    "def f():\n    n = 0\n    def g():\n        nonlocal n\n        n += 1\n    g()\n    return n\nprint(f())",
    "match [1, 2]:\n    case [a, *b]: print(a, b, sep='-', end='!')",
    "import dataclasses, pickle\n@dataclasses.dataclass\nclass P:\n    x: int\nprint(pickle.loads(pickle.dumps(P(1))))",
    "try:\n    1 / 0\nexcept:\n    print('caught')\nelse:\n    print('no')\nfinally:\n    print('ação')",
    "if __name__ == '__main__': print((y := 3) + y, list({'a', 'b', 'c', 'd'}))",
]


def test_code_prints_what_python_prints(guarded):
    for program in PROGRAMS:
        environment = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "LD_LIBRARY_PATH": os.getenv("LD_LIBRARY_PATH", "")}
        printed = subprocess.check_output([sys.executable, "-Sc", program], text=True, env=environment)
        assert steps(guarded, program) == [{"output": printed.rstrip(), "error": None}]


@pytest.mark.parametrize(
    ("code", "answer"),
    [
        ("for n in (3, 5):\n    if n % 2 == 0: break\nelse:\n    final_answer('odd')\nfinal_answer('even')", "odd"),
        ("try:\n    final_answer(1)\nexcept Exception:\n    final_answer('swallowed')", 1),
        ("while True:\n    try:\n        final_answer(2)\n    except:\n        pass", 2),
        ("try:\n    final_answer(3)\nfinally:\n    final_answer('later')", 3),
        ("import contextlib\nwith contextlib.suppress(BaseException):\n    final_answer(4)\n1 / 0", 4),
        ("import numpy\nfinal_answer(answer={'a': (numpy.float32(0.5), numpy.arange(2))})", {"a": [0.5, [0, 1]]}),
        ("from sympy import *\nfinal_answer([Integer(4), Rational(1, 3), Float(1.5), pi])", [4, "1/3", 1.5, "pi"]),
        ("import sys\nsys.set_int_max_str_digits(0)\nfinal_answer(10**5000)", "1" + "0" * 5000),
        ("from decimal import Decimal\nfinal_answer([Decimal('1.234'), 1e999, '\\ud800'])", [1.234, "inf", "\\ud800"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_first_answer_counts_and_no_handler_swallows_it(guarded, code, answer):
    assert steps(guarded, code)[0]["answer"] == answer


def test_errors_keep_the_output_and_the_state_and_name_no_path_of_this_machine(guarded):
    codes = ["x = 1\nprint('before')\nread_file('none.txt')", "x +", "exit()", "input()", "x + 1"]
    missing, syntax, leaving, asking, last = steps(guarded, *codes)
    assert missing == {
        "output": "before",
        "error": "  File \"<step 1>\", line 3\n    read_file('none.txt')\n"
        "FileNotFoundError: [Errno 2] No such file or directory: './none.txt'",
    }
    assert "SyntaxError" in syntax["error"]
    assert "SystemExit" in leaving["error"]
    assert asking["error"]
    assert last == {"output": "2", "error": None}
    assert steps(guarded, "import numpy\nnumpy.mean([])")[0]["output"].startswith("numpy/")


def test_long_output_keeps_its_two_ends(guarded):
    (report,) = steps(guarded, "import os\nprint('first', 'é' * 10**6)\n_ = os.write(2, b'last')")
    assert report["output"] == f"first {'é' * 3994}\n[…]\n{'é' * 3995}\nlast"


def test_a_task_starts_clean_and_repeats_itself(guarded):
    codes = ["import math, os, random\nprint(os.listdir(), math.pi, 'x' in globals(), random.random(), os.getcwd())"]
    codes += ["write_file('mine.py', 'x = 5')\nmath.pi = 3", "from mine import x\nx"]
    first = steps(guarded, *codes)
    assert first[0]["output"].startswith("[] 3.141592653589793 False 0.")
    assert first[2]["output"] == "5"
    assert steps(guarded, *codes) == first


def test_no_secret_is_in_a_tasks_environment_and_its_folder_is_removed(guarded):
    code = "import os\nprint(os.environ, open('/proc/self/environ').read(), sep='')\n"
    (report,) = steps(guarded, code + "final_answer([os.getcwd(), os.path.expanduser('~')])")
    assert "PYTHONHASHSEED" in report["output"]
    assert "dummy_secret" not in report["output"]
    folder, home = report["answer"]
    assert folder == home
    assert not Path(folder).exists()


def test_web_tools_exist_only_on_request_and_then_code_too_reaches_no_private_address(guarded):
    assert "NameError" in steps(guarded, "visit_page")[0]["error"]
    asked = []
    with serving(lambda path, body: asked.append(path)) as url, closing(started(SandboxLimits(tools=["web"]))) as web:
        reports = steps(web, f"visit_page({url!r})", f"import urllib.request\nurllib.request.urlopen({url!r})")
    assert all("is not a public address" in report["error"] for report in reports)
    assert not asked


def test_memory_is_limited_and_a_crash_ends_one_task_only(guarded):
    assert steps(guarded, "len(bytes(300 << 20))", "bytes(600 << 20)") == [
        {"output": str(300 << 20), "error": None},
        "out_of_memory",
    ]
    assert steps(guarded, "import os\nos.abort()") == ["crashed"]
    assert steps(guarded, "import os\nos.kill(os.getpid(), 9)") == ["failed"]
    assert "too large" in steps(guarded, "open('a', 'wb').truncate(1 << 30)")[0]["error"]


SPAWN = """import os, subprocess
children = [subprocess.Popen(['sleep', '600'], start_new_session=own).pid for own in (False, True)]
orphan = subprocess.check_output('setsid sleep 600 >/dev/null 2>&1 & echo $!', shell=True)
print(os.getppid(), os.getpid(), *children, int(orphan))"""


def test_every_way_of_ending_leaves_no_process(hasty):
    endings = ["while True: pass", "10 ** 10 ** 9", "import time\ntime.sleep(600)", "os._exit(1)", "final_answer(1)"]

    def check_alive(reports):
        assert all(is_alive(int(pid)) for pid in reports[0]["output"].split())

    async def all_at_once():
        return await asyncio.gather(*(task(hasty, SPAWN, check_alive, ending) for ending in endings))

    results = asyncio.run(all_at_once())
    assert [end for _, end in results] == [*["timeout"] * 3, "crashed", {"output": "", "error": None, "answer": 1}]
    assert not [pid for first, _ in results for pid in first["output"].split()[1:] if is_alive(int(pid))]
    assert steps(hasty, "'children' in globals()")[0]["output"] == "False"


def test_neither_waiting_for_the_model_nor_slurms_warning_ends_a_task(hasty):
    def warn_and_wait(reports):
        for pid in reports[0]["output"].split():
            for warning in (signal.SIGUSR1, signal.SIGTERM):
                os.kill(int(pid), warning)
        time.sleep(2.2)

    assert steps(hasty, "import os\nprint(os.getpid(), os.getppid())", warn_and_wait, "1 + 1")[1]["output"] == "2"


# The client of a remote sandbox service. Its sandbox is a Python process that can import nothing of this project.
E2B = r"""
import json, os, subprocess, sys, types
KERNEL = '''
import contextlib, io, json, sys
names = {}
for line in sys.stdin:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(json.loads(line), names)
    print(json.dumps(printed.getvalue()), flush=True)
'''
def note(*words):
    with open(os.environ["E2B_NOTES"], "a") as notes:
        print(*words, file=notes)

class Sandbox:
    def __init__(self, timeout, template):
        note("start", template, os.environ["E2B_API_KEY"], "HF_TOKEN" in os.environ)
        variables = {name: os.getenv(name, "") for name in ("LD_LIBRARY_PATH", "TMPDIR")}
        self.kernel = subprocess.Popen([sys.executable, "-Sc", KERNEL], stdin=-1, stdout=-1, text=True, env=variables)

    def run_code(self, code):
        print(json.dumps(code), file=self.kernel.stdin, flush=True)
        printed = json.loads(self.kernel.stdout.readline())
        logs = types.SimpleNamespace(stdout=[printed[:20], printed[20:]])
        return types.SimpleNamespace(logs=logs, error=None, results=[])

    def kill(self):
        self.kernel.kill()
        note("removed")
"""


def test_a_container_gives_the_same_reports_and_is_removed_also_at_the_deadline(guarded, tmp_path, monkeypatch):
    write(tmp_path / "e2b_code_interpreter.py", E2B.encode())
    variables = {"PYTHONPATH": tmp_path, "E2B_NOTES": tmp_path / "notes", "E2B_API_KEY": "dummy", "HF_TOKEN": "dummy"}
    for name, value in (variables | {"TMPDIR": tmp_path}).items():
        monkeypatch.setenv(name, str(value))
    codes = ["write_file('a', 'é</result>')\nprint(grep('é'))", "1 / 0", "try: final_answer(1.5)\nexcept: pass"]
    limits = SandboxLimits(tools=["files"], step_timeout=2, container="e2b", container_args={"template": "mine"})
    with closing(started(limits)) as contained:
        assert steps(contained, *codes) == steps(guarded, *codes)
        assert steps(contained, "import time\ntime.sleep(600)") == ["timeout"]
        assert (tmp_path / "notes").read_text() == "start mine dummy False\nremoved\n" * 2
        (tmp_path / "notes").unlink()
        (tmp_path / "notes").mkdir()
        with pytest.raises(FoundryError, match=r"--container e2b did not start: .*Is a directory"):
            steps(contained, "1")


@pytest.mark.parametrize("name", CONTAINERS)
def test_smolagents_executors_take_our_arguments(name):
    import inspect

    import smolagents

    from llm_foundry.synthetic.agents.isolation.containers import EXECUTORS, get_executor_kwargs

    arguments = get_executor_kwargs(SandboxLimits(container=name))
    bound = inspect.signature(getattr(smolagents, EXECUTORS[name])).bind([], None, **arguments)
    assert arguments.keys() <= (bound.arguments | bound.kwargs).keys()


if __name__ == "__main__":
    main(__file__)
