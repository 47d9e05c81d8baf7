"""Several processes share one large file, and write what one process would."""

import bz2
import gzip
import json
import lzma
import os
import random
import signal
import time
from functools import partial

import psutil
import pyarrow
import pytest

from llm_foundry.shared import record_stage
from llm_foundry.shared.executors import pool
from llm_foundry.shared.executors.options import TaskOptions
from llm_foundry.shared.executors.pool import BatchMapper
from llm_foundry.shared.stages.output_dir import WorkItem
from llm_foundry.shared.utils.errors import FoundryError, UserError

from helpers import (
    DECONTAMINATE,
    ENCODE,
    MINHASH,
    QUALITY,
    documents,
    jsonl,
    main,
    manifest,
    refused,
    results,
    run,
    words_of,
    write,
)
from web_helpers import LID_MODEL, THRESHOLDS, page

CONVERT = "data/formatting/convert"
FULL = pytest.mark.full


@pytest.fixture
def taken(monkeypatch):
    """Makes small files large and batches small. Lists whether each batch's result came from a helper."""
    from llm_foundry.data.filters.duplicates import signatures
    from llm_foundry.data.tokenization.stores import encoding

    def take(future):
        found.append(isinstance(future.result(), os.PathLike))
        return original(future)

    found, original = [], pool._take
    monkeypatch.setattr(pool, "_take", take)
    monkeypatch.setattr(pool, "BYTES_PER_PROCESS", 100)
    for module in (record_stage, encoding, signatures):
        monkeypatch.setattr(module, "BATCH_RECORDS", 7)
    return found


def make_content():
    """Rows without ids, with copies, empty texts and bad lines, of which more than a sample is rejected."""
    rows = [{"text": row["text"] * bool(n % 5), "part": n % 3} for n, row in enumerate(documents(130) + documents(9))]
    return b"".join(jsonl([row]) + b"no JSON\n" * (n % 23 == 0) for n, row in enumerate(rows)) + b"[]\n"


def assert_same_in_two_processes(script, folder, taken, **flags):
    for workers in (1, 2):
        run(script, output=folder / str(workers), workers=workers, **flags)
    assert results(folder / "2") == results(folder / "1")
    assert list(manifest(folder / "2")["counts"]) == list(manifest(folder / "1")["counts"])
    assert True in taken and False in taken


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (ENCODE, {"tokenizer": ..., "max_length": 64}),
        (MINHASH, {"language": "en", "buckets": 1}),
        ("data/formatting/stratify", {"by": "part"}),
        pytest.param(CONVERT, {"sample": 0.8, "parser": "add_uuid"}, marks=FULL),
        pytest.param(QUALITY, {"language": "en", "tokenizer": ...}, marks=FULL),
        pytest.param(CONVERT, {"format": "parquet"}, marks=FULL),
        pytest.param(CONVERT, {"shard_tokens": 5000, "tokenizer": ...}, marks=FULL),
        pytest.param(DECONTAMINATE, {"against": ...}, marks=FULL),
        pytest.param("data/filters/language", {"language": "en", "method": "script"}, marks=FULL),
        pytest.param("tools/count_tokens", {"tokenizer": ...}, marks=FULL),
    ],
)
def test_two_processes_write_the_bytes_of_one(script, flags, prepared, tmp_path, taken):
    given = {"tokenizer": prepared / "tok", "against": write(tmp_path / "items.jsonl", documents(30))}
    flags = {name: given[name] if value is ... else value for name, value in flags.items()}
    source = write(tmp_path / "a.jsonl.gz", gzip.compress(make_content()))
    assert_same_in_two_processes(script, tmp_path, taken, input=source, max_malformed=0.1, **flags)


@pytest.mark.parametrize(
    "compress",
    [
        gzip.compress,
        pytest.param(lzma.compress, marks=FULL),
        pytest.param(partial(bz2.compress, compresslevel=1), marks=FULL),
        pytest.param(partial(pyarrow.compress, codec="zstd", asbytes=True), marks=FULL),
    ],
)
def test_a_cut_file_is_refused_and_leaves_no_data_unless_the_loss_is_accepted(compress, tmp_path, taken):
    source = write(tmp_path / "a.jsonl", compress(jsonl(documents(1500)))[:-200])
    assert "cut short" in refused(CONVERT, input=source, output=tmp_path / "out", workers=2)
    assert not list(tmp_path.glob("out/data/*"))
    assert_same_in_two_processes(CONVERT, tmp_path, taken, input=source, skip_damaged=True)
    assert manifest(tmp_path / "2")["counts"]["rejected"] == {"damaged_file": 1}


@FULL
@pytest.mark.parametrize("script", ["data/cc/extract", "data/cc/fineweb2"])
def test_two_processes_extract_one_archive_as_one_does(script, tmp_path, taken, monkeypatch):
    from llm_foundry.data.cc.pages import pipeline

    monkeypatch.setattr(pipeline, "BATCH_RECORDS", 2)
    pages = [page(language, number) for number in range(8) for language in ("pt", "en")]
    flags = {"input": write(tmp_path / "a.warc.gz", b"".join(pages)[:-100]), "language": "pt"}
    if script.endswith("fineweb2"):
        flags["thresholds"] = write(tmp_path / "por_Latn.json", json.dumps(THRESHOLDS).encode())
    flags |= {"lid_model": LID_MODEL, "no_url_filter": True, "skip_damaged": True}
    assert_same_in_two_processes(script, tmp_path, taken, **flags)


def test_a_users_parser_sees_all_rows_of_a_file_in_one_process(tmp_path, taken):
    code = b"seen = []\ndef parse(row, config):\n    seen.append(0)\n    return row if len(seen) <= 3 else None\n"
    flags = {"input": write(tmp_path / "a.jsonl.gz", documents(60)), "parser": write(tmp_path / "first.py", code)}
    run(CONVERT, output=tmp_path / "out", workers=2, **flags)
    assert manifest(tmp_path / "out")["counts"]["written"] == 3


@FULL
def test_a_slurm_task_shares_its_file_among_its_cpus(cluster, tmp_path):
    rows = [{"text": random.Random(number).randbytes(50_000).hex()} for number in range(170)]
    source, output = write(tmp_path / "a.jsonl.gz", rows), tmp_path / "out"
    assert source.stat().st_size > 2 * pool.BYTES_PER_PROCESS
    result = cluster.foundry(CONVERT, *words_of(input=source, output=output, executor="slurm", cpus=2))
    assert result.returncode == 0, result.stderr
    run(CONVERT, input=source, output=tmp_path / "local")
    assert results(output) == results(tmp_path / "local")


def plan(sizes, **tasks):
    items = [WorkItem(str(number), "", size << 20, None) for number, size in enumerate(sizes)]
    mapper, left = BatchMapper.plan(abs, items, TaskOptions(**tasks))
    return [mapper.processes.get(item.name, 1) for item in items], left.workers


def test_cores_go_by_size_and_never_exceed_the_workers():
    assert plan([200], workers=2) == ([2], 1)
    assert plan([1, 200, 1], workers=2) == ([1, 2, 1], 1)
    assert plan([100] * 3, workers=16) == ([5] * 3, 4)
    assert plan([100] * 20, workers=16) == ([1] * 20, 16)
    assert plan([7], workers=16) == ([1], 16)
    assert plan([100, 1], workers=50, executor="slurm", cpus=4) == ([4, 1], 50)
    rng = random.Random(0)
    for _ in range(500):
        sizes, workers = [rng.choice([0, 1, 50, 70, 900]) for _ in range(rng.randint(1, 9))], rng.randint(1, 40)
        processes, left = plan(sizes, workers=workers)
        assert left >= 1 and sum(sorted(processes)[-left:]) <= workers


def map_in_two(function, batches):
    item = WorkItem("a", "", 1 << 30, None)
    return BatchMapper.plan(function, [item], TaskOptions(workers=2))[0].map("a", batches)


def test_behind_a_slow_batch_only_a_few_are_read():
    seconds = iter([0.5, *[0] * 100])
    next(map_in_two(time.sleep, seconds))
    assert len(list(seconds)) > 80


def test_a_helpers_error_or_death_ends_the_unit_and_leaves_no_process():
    from llm_foundry.shared.utils.languages import parse_language

    before = set(psutil.Process().children())
    with pytest.raises(UserError, match="nonsense"):
        list(map_in_two(parse_language, ["nonsense"]))
    with pytest.raises(FoundryError, match="A worker was killed"):
        list(map_in_two(signal.raise_signal, [signal.SIGKILL]))
    assert not [child for child in set(psutil.Process().children()) - before if "spawn_main" in str(child.cmdline())]


if __name__ == "__main__":
    main(__file__)
