import gc
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from filelock import FileLock

import forkserver
import helpers
from helpers import BPE, ENCODE, PACK, SPLIT, documents, run, write
from slurm_cluster import running_cluster, why_no_cluster

helpers.use_this_checkout()
pytest.register_assert_rewrite("template_helpers")
# Without bytecode, each process would compile torch anew. Where none may lie beside the source, it goes to a cache.
if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
    sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = str(Path.home() / ".cache/llm-foundry/bytecode")
    sys.dont_write_bytecode = False
# One thread: tests run side by side, and a sum's rounding depends on the number of threads.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
# No test may use this user's own settings, or a Slurm or a cloud account that it did not set up.
for name in list(os.environ):
    if name.startswith(("SLURM_", "SBATCH_", "LLM_FOUNDRY_", "AWS_", "RAY_")):
        del os.environ[name]
os.environ |= {"LLM_FOUNDRY_PERSONAL": os.devnull, "LLM_FOUNDRY_THREADS": "1", "SLURM_CONF": os.devnull}
os.environ["DISABLE_MULTIPROC"] = "1"  # lm-eval would fork a process that has threads
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}
# A shell has its background jobs ignore Ctrl-C, and nohup a hang-up. The tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
forkserver.use_environment(os.environ)

# These files start first, so that no worker is left alone with one at the end.
SLOWEST = ["howto", "shipped_recipes", "installing", "templates", "parallel", "alignment_ranks", "experts"]
SLOWEST += ["context_parallel", "phases", "layout", "recipes", "handover", "executors", "examples", "quickstart"]
SLOWEST += ["interruptions", "launching", "generation", "evals", "trainer", "experiments"]


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the full-size checks")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    # A file stays on one worker, which alone builds its fixtures and imports its libraries. Full-size tests spread out.
    for item in items:
        if not item.get_closest_marker("full") and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(topic(item)))
    items.sort(key=lambda item: SLOWEST.index(topic(item)) if topic(item) in SLOWEST else len(SLOWEST))


def topic(item):
    return item.path.stem.removeprefix("test_")


def pytest_collection_finish():
    # Each of accelerate's collections would walk all that has been imported, which takes a second.
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    forkserver.kill_all()


@pytest.fixture(scope="session")
def full(request):
    return request.config.getoption("--full")


@pytest.fixture(scope="session", autouse=True)
def this_checkout_in_workers(tmp_path_factory):
    """The workers that a script spawns from this process get our sys.path, and would import the installed checkout."""
    folder = tmp_path_factory.mktemp("checkout")
    (folder / "llm_foundry").symlink_to(helpers.ROOT)
    sys.path.append(str(folder))


@pytest.fixture(autouse=True)
def own_environment(tmp_path_factory):
    with patch.dict(os.environ, LLM_FOUNDRY_CACHE=str(tmp_path_factory.mktemp("cache"))):
        yield


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """A running three-node Slurm."""
    if reason := why_no_cluster():
        pytest.skip(reason)
    with running_cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """A function that has `build` fill the folder `name`, once for all of xdist's workers, and returns the folder."""
    base = tmp_path_factory.getbasetemp()
    root = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def built(name, build):
        folder, done = root / name, root / f"{name}.done"
        with FileLock(root / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                build(folder)
                done.touch()
        return folder

    return built


@pytest.fixture(scope="session")
def prepared(build_once):
    """A folder with raw text, a tokenizer, tokens and packed rows of 32. Tests must not change it."""
    return build_once("prepared", prepare)


def prepare(root):
    for part in range(3):
        rows = [row for length in range(1, 5) for row in documents(10, f"{part}-{length}", length)]
        write(root / "raw" / f"{part}.jsonl", [row | {"text": row["text"][: 9 + n * 7]} for n, row in enumerate(rows)])
    run(BPE, input=root / "raw", output=root / "tok", vocab_size=400)
    run(ENCODE, input=root / "raw", output=root / "tokens", tokenizer=root / "tok")
    run(SPLIT, input=root / "tokens", output=root / "split", validation=10)
    for half in ("train", "validation"):
        run(PACK, input=root / "split" / half, output=root / half, seq_len=32)


@pytest.fixture(scope="session")
def base_model(prepared, build_once):
    """A model from our pretrainer, which has never seen a conversation."""
    from alignment_helpers import pretrained

    return build_once("base", lambda folder: pretrained(prepared, folder)) / "model"


@pytest.fixture
def watch(monkeypatch):
    """Notes each step's rows and the last trainer, and asks to stop after the steps in `stop_at`."""
    from llm_foundry.distributed.training.loop import Pretrainer
    from llm_foundry.shared.scheduler.preemption import StopRequest

    class Watch:
        step, stop_at = 0, ()

    seen, step = Watch(), Pretrainer.train_step
    seen.rows = {}

    def watched(trainer, number, batch, done):
        seen.step, seen.trainer = number, trainer
        seen.rows[number] = [row for micro in batch.micro_batches for row in micro.input_ids.tolist()]
        return step(trainer, number, batch, done)

    monkeypatch.setattr(Pretrainer, "train_step", watched)
    monkeypatch.setattr(StopRequest, "reason", lambda *_: "the test" if seen.step in seen.stop_at else None)
    return seen
