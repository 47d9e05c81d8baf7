"""A crawl's server that throttles: one rate for all tasks, partial files, and the choice of a route."""

import gzip
import io
import json
import os
import random
import sys
import threading
import time
import tomllib
from itertools import count, pairwise

import pyarrow.parquet
import pytest

from llm_foundry.data.cc.crawl import index
from llm_foundry.data.cc.crawl.costs import DownloadBudget
from llm_foundry.data.cc.crawl.paths import CrawlOptions
from llm_foundry.data.cc.pages import warc
from llm_foundry.shared.utils import throttle
from llm_foundry.shared.utils.errors import UserError

from helpers import ROOT, call, main, manifest, records, refused, results, run, start, wait_for
from web_helpers import CRAWL, LID_MODEL, Firewall, crawl_files, inside, page, unreliable, warc_record

DOWNLOAD, EXTRACT = "data/cc/download", "data/cc/extract"
QUICK = {"crawl": CRAWL, "requests_per_second": 1000}


def record(name, size=200):
    return warc_record(name, random.Random(name).randbytes(size))


def spread(archives, pages):
    """Each archive has `pages` in Portuguese, too far apart for one range."""
    filler = record("other", 270_000)
    return [
        [each for n in range(pages) for each in (("por", record(f"{number}/{n}")), ("eng", filler))]
        for number in range(archives)
    ]


def wanted_of(archives):
    return [content for archive in archives for language, content in archive if language == "por"]


def fetched(folder):
    return b"".join(path.read_bytes() for path in sorted(folder.glob("data/*")))


def archive_bytes(sent):
    return sum(size for path, size in sent if path.endswith(".warc.gz"))


@pytest.fixture
def short_pauses(monkeypatch, tmp_path):
    """Also for worker processes. Each unit is one archive's pages."""
    lines = ["import llm_foundry.shared.utils.throttle as throttle", "throttle.FIRST_PAUSE = 0.4"]
    (tmp_path / "site").mkdir()
    checkout = f"import runpy; runpy.run_path({str(ROOT / 'shared/checkout.py')!r})"
    (tmp_path / "site/sitecustomize.py").write_text("\n".join([checkout, *lines]))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setattr(index, "RECORDS_PER_FILE", 1)
    monkeypatch.setattr(throttle, "FIRST_PAUSE", 0.4)


def test_four_tasks_are_blocked_at_most_twice_and_fetch_no_byte_again(short_pauses, tmp_path):
    archives, firewall = spread(4, 20), Firewall(most=12, window=1, block_seconds=1)
    with unreliable(crawl_files(archives), lambda path: firewall(path) if ".warc" in path else None) as (server, sent):
        flags = {"crawl": CRAWL, "server": server, "language": "pt", "route": "ranges", "requests_per_second": 30}
        run(DOWNLOAD, **flags, output=tmp_path / "out", tasks=4, workers=4)
    assert fetched(tmp_path / "out") == b"".join(wanted_of(archives))
    assert archive_bytes(sent) == sum(map(len, wanted_of(archives)))
    assert 1 <= len(firewall.blocks) <= 2
    # Each pause costs one probe, and the requests that were under way. Tasks that went on would send 30 a second.
    assert len(firewall.refused) <= 8 * len(firewall.blocks)
    assert sum("records-" in log.read_text() for log in tmp_path.glob("out/logs/task_*")) == 4
    assert sent.agents == {f"llm-foundry/{tomllib.loads((ROOT / 'pyproject.toml').read_text())['project']['version']}"}


@pytest.mark.full
def test_a_slurm_arrays_tasks_share_the_rate_and_the_pause(cluster, short_pauses, tmp_path):
    with (tmp_path / "site/sitecustomize.py").open("a") as file:
        file.write("\nimport llm_foundry.data.cc.crawl.index as index\nindex.RECORDS_PER_FILE = 1")
    archives, firewall = spread(4, 40), Firewall(most=12, window=1, block_seconds=2)
    serving = unreliable(crawl_files(archives), lambda path: firewall(path) if ".warc" in path else None)
    with inside(cluster, serving) as (server, sent):
        flags = ["--crawl", CRAWL, "--server", server, "--language", "pt", "--route", "ranges", "--wait"]
        flags += ["--requests-per-second", 30, "--executor", "slurm", "--tasks", 4, "--output", tmp_path / "out"]
        cluster.ask(sys.executable, f"{DOWNLOAD}.py", *flags, "--cpus", 64)  # so that they need two nodes
    assert fetched(tmp_path / "out") == b"".join(wanted_of(archives))
    assert archive_bytes(sent) == sum(map(len, wanted_of(archives)))
    assert 1 <= len(firewall.blocks) <= 2


@pytest.mark.full
def test_the_template_goes_on_after_the_signal_for_its_time_limit(cluster, tmp_path):
    archives = spread(1, 40)
    with inside(cluster, unreliable(crawl_files(archives), lambda path: None)) as (server, sent):
        flags = ["--crawl", CRAWL, "--server", server, "--language", "pt", "--route", "ranges"]
        job = cluster.sbatch("data/slurm/download.sbatch", *flags, "--output", tmp_path / "out")
        cluster.until(lambda: archive_bytes(sent))
        cluster.ask("scancel", "--batch", "--signal=USR1", job)
        cluster.drain()
    assert "Stopped for a signal" in cluster.log(job)
    assert fetched(tmp_path / "out") == b"".join(wanted_of(archives))
    assert archive_bytes(sent) == sum(map(len, wanted_of(archives)))


def test_any_number_of_tasks_keep_to_one_rate_and_a_few_connections():
    limits, turns, held, most = throttle.Throttle("http://127.0.0.1", 3, 50), [], set(), []

    def task():
        for _ in range(4):
            with limits.connect():
                turns.append(time.time())
                held.add(threading.current_thread())
                most.append(len(held))
                time.sleep(0.08 if len(turns) < 12 else 0)
                held.remove(threading.current_thread())

    threads, began = [threading.Thread(target=task) for _ in range(10)], time.time()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(turns), 1 < max(most) <= 3) == (40, True)
    assert all(at - began >= number / 50 for number, at in enumerate(sorted(turns)))


@pytest.mark.parametrize("route", ["ranges", "archives", None])
def test_a_lasting_refusal_gives_advice_and_loses_nothing(tmp_path, monkeypatch, route):
    monkeypatch.setattr(throttle, "FIRST_PAUSE", 0.002)
    archives, asked = spread(2, 4), count()
    files = crawl_files(archives)
    script = {"ranges": [None] * 5, "archives": [None, "cut"], None: ["cut"]}[route] + ["forbidden"] * 7

    def faults(path):
        return script[number] if ".warc" in path and (number := next(asked)) < len(script) else None

    monkeypatch.setattr("llm_foundry.shared.utils.download.FIRST_WAIT", 0.001)
    with unreliable(files, faults) as (server, sent):
        flags = QUICK | {"server": server, "output": tmp_path / "out", "language": route and "pt", "route": route}
        code, printed = call(DOWNLOAD, **flags)
        assert (code, "still answers 403 after 6 pauses" in printed, "Nothing is lost" in printed) == (1, True, True)
        run(DOWNLOAD, **flags, max_hours=1e-9)  # which only refuses a download that has not begun
    whole = b"".join(content for path, content in files.items() if path.endswith(".warc.gz"))
    assert fetched(tmp_path / "out") == (b"".join(wanted_of(archives)) if route else whole)
    assert archive_bytes(sent) <= len(whole if route != "ranges" else fetched(tmp_path / "out"))


def test_a_killed_download_continues_after_its_last_whole_record(tmp_path):
    archives, asked, stalled, killed = spread(1, 8), count(), threading.Event(), threading.Event()

    def faults(path):
        if ".warc" in path and next(asked) == 5:
            stalled.set()
            killed.wait(100)
            return "busy"
        return None

    with unreliable(crawl_files(archives), faults) as (server, sent):
        flags = QUICK | {"server": server, "output": tmp_path / "out", "language": "pt", "route": "ranges"}
        process = start(DOWNLOAD, **flags, workers=1, connections=1)
        assert wait_for(stalled.is_set, process)
        process.kill()
        process.communicate()
        killed.set()
        (partial,) = tmp_path.glob("out/.foundry/work/*.download")
        partial.write_bytes(partial.read_bytes() + wanted_of(archives)[5][:50])  # as a node's crash may leave it
        run(DOWNLOAD, **flags, connections=1)
    assert fetched(tmp_path / "out") == b"".join(wanted_of(archives))
    assert archive_bytes(sent) == sum(map(len, wanted_of(archives)))


@pytest.mark.parametrize("fault", [None, "forbidden"])
def test_a_job_stops_for_its_time_limit_also_in_a_pause_and_the_other_route_continues(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(throttle, "FIRST_PAUSE", 1.5)
    archives, asked = spread(1, 6), count()

    def faults(path):
        if ".warc" in path and next(asked) == 3:
            (tmp_path / "stop").touch()
            return fault
        return None

    with unreliable(crawl_files(archives), faults) as (server, sent):
        flags = QUICK | {"server": server, "output": tmp_path / "out", "language": "pt"}
        with monkeypatch.context() as job:
            job.setenv("LLM_FOUNDRY_JOB_FOLDER", str(tmp_path))
            assert (call(DOWNLOAD, **flags, route="ranges")[0], (tmp_path / "stopped").exists()) == (75, True)
        sent.clear()
        run(DOWNLOAD, **flags, route="archives")
    assert fetched(tmp_path / "out") == b"".join(wanted_of(archives))
    assert archive_bytes(sent) == sum(len(content) for _, content in archives[0][6 if fault else 8 : -1])


@pytest.mark.parametrize("seed", range(3))
def test_both_routes_give_the_same_files_at_the_printed_cost(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(index, "RECORDS_PER_FILE", 5)
    monkeypatch.setattr(index, "ROWS_IN_MEMORY", 8)
    rng, kinds = random.Random(seed), [("por", 100), ("por", 900), ("eng", 100), ("eng", 270_000)]
    drawn = [rng.choices(kinds, k=rng.randint(1, 12)) for _ in range(7)]
    archives = [[(code, record(f"{a}/{n}", size)) for n, (code, size) in enumerate(one)] for a, one in enumerate(drawn)]
    places = [[n for n, (code, _) in enumerate(one) if code == "por"] for one in drawn]
    far_gaps = sum(kinds[-1] in one[a:b] for one, rows in zip(drawn, places, strict=True) for a, b in pairwise(rows))
    expected = {"archives": sum(map(bool, places)), "ranges": sum(map(bool, places)) + far_gaps}
    for route, requests in expected.items():
        with unreliable(crawl_files(archives, shuffled=True), lambda path: None) as (server, sent):
            printed = run(DOWNLOAD, **QUICK, server=server, language="pt", route=route, output=tmp_path / route)
        (row,) = [line.split() for line in printed.splitlines() if line.startswith(route)]
        assert int(row[1]) == sum(path.endswith(".warc.gz") for path, _ in sent) == requests
        assert float(row[2]) == pytest.approx(archive_bytes(sent) / 1e9, rel=1e-3)
    assert results(tmp_path / "ranges") == results(tmp_path / "archives")
    found, given = (gzip.decompress(each) for each in (fetched(tmp_path / "ranges"), b"".join(wanted_of(archives))))
    assert sorted(found.split(b"WARC/1.0")) == sorted(given.split(b"WARC/1.0"))


def test_the_quicker_route_is_taken_at_real_sizes():
    """The pages are those of CC-MAIN-2024-42, in 90,000 archives of a gigabyte."""
    crawl, whole = CrawlOptions(CRAWL, "http://127.0.0.1"), (90_000, 85 * 10**12)
    bengali, portuguese = ({"ranges": (n, 30_000 * n), "archives": whole} for n in (2_959_065, 57_754_152))
    assert DownloadBudget().choose_route(crawl, bengali) == "ranges"
    assert DownloadBudget(max_hours=300).choose_route(crawl, portuguese) == "archives"
    with pytest.raises(UserError, match=r"about 236 hours.*download_fineweb2\.py"):
        DownloadBudget().choose_route(crawl, portuguese)


def test_a_long_download_is_refused_before_it_starts_and_keeps_its_scan(tmp_path):
    files = crawl_files(spread(2, 2))
    with unreliable(files, lambda path: None) as (server, sent):
        flags = QUICK | {"server": server, "language": "pt", "output": tmp_path / "out"}
        assert "FineWeb-2" in refused(DOWNLOAD, **flags, max_hours=1e-9)
        assert "FineWeb-2" in refused(DOWNLOAD, **QUICK, server=server, output=tmp_path / "whole", max_hours=1e-3)
        assert not archive_bytes(sent)
        sent.clear()
        assert "Taking the route 'archives'" in run(DOWNLOAD, **flags | {"requests_per_second": 20})
    assert [path[-14:] for path, _ in sent] == ["part-0.warc.gz", "part-1.warc.gz"]


def test_a_block_of_long_ago_does_not_count_against_a_new_run(monkeypatch):
    limits = throttle.Throttle("http://127.0.0.1", 1, 6)
    with limits.connect():
        for _ in range(throttle.PAUSES):
            limits.note_refusal(time.time(), 403, 0)
    assert limits.get_rate() == 2
    later = time.time() + 2 * throttle.SLOW_SECONDS
    monkeypatch.setattr(time, "time", lambda: later)
    assert limits.get_rate() == 6
    limits.note_refusal(later, 403, 0)
    assert limits.get_rate() == 2


def test_damaged_records_are_counted_once_and_too_many_are_asked_for_again(tmp_path):
    archives = [[("por", record(str(n))) for n in range(4)]]
    files = crawl_files(archives)
    (path,) = [path for path in files if path.endswith(".warc.gz")]
    first, second, third, last = wanted_of(archives)
    with unreliable(files, lambda path: None) as (server, _):
        flags = QUICK | {"server": server, "language": "pt", "output": tmp_path / "out"}
        files[path] = first + bytes(len(second + third)) + last
        assert "not where the index says" in call(DOWNLOAD, **flags)[1]
        files[path] = first + second + bytes(len(third)) + last
        run(DOWNLOAD, **flags)
    assert fetched(tmp_path / "out") == first + second + last
    assert manifest(tmp_path / "out")["counts"]["rejected"] == {"damaged": 1}


@pytest.mark.parametrize(("language", "code"), [("bho", "bih"), ("tw", "aka"), ("mww", "hmn"), ("bih", "bih")])
def test_a_language_is_found_under_the_indexs_own_code(tmp_path, language, code):
    with unreliable(crawl_files([[(code, record("a")), ("eng", record("b"))]]), lambda path: None) as (server, _):
        run(DOWNLOAD, **QUICK, server=server, language=language, output=tmp_path / "out")
    assert fetched(tmp_path / "out") == record("a")


def test_an_unknown_language_and_an_offline_node_are_refused_before_any_scan(tmp_path):
    with unreliable(crawl_files(spread(2, 1)), lambda path: None) as (server, sent):
        flags = QUICK | {"server": server, "output": tmp_path / "out"}
        assert "does not know the language 'ast'" in refused(DOWNLOAD, **flags, language=["pt", "ast"])
        assert not sent
        run(DOWNLOAD, **flags, language="pt")
        os.environ["HF_HUB_OFFLINE"] = "1"
        assert "already finished" in run(DOWNLOAD, **flags, language="pt")
        assert "on a login node" in refused(DOWNLOAD, **flags | {"output": tmp_path / "other"}, language="de")


def test_an_unfinished_download_of_the_first_release_goes_on_in_its_order(tmp_path, monkeypatch):
    """That release fetched each list of the scan as it stood, and its settings had no `order`."""
    monkeypatch.setattr(throttle, "PAUSES", 0)
    archives, asked = spread(2, 3), count()
    files = crawl_files(archives, shuffled=True)
    job = {"format_version": 1, "script": "data/cc/download.py", "settings": {"codes": ["por"], "any_rank": False}}
    (tmp_path / "out/.foundry").mkdir(parents=True)
    (tmp_path / "out/.foundry/job.json").write_text(json.dumps(job | {"inputs": []}))
    with unreliable(files, lambda path: "forbidden" if ".warc" in path and next(asked) == 1 else None) as (server, _):
        flags = QUICK | {"server": server, "language": "pt", "output": tmp_path / "out", "route": "ranges"}
        assert call(DOWNLOAD, **flags)[0] == 1
        assert "keeps the rules" in run(DOWNLOAD, **flags)
    tables = [pyarrow.parquet.read_table(io.BytesIO(files[path])) for path in files if path.endswith(".parquet")]
    rows = [row for table in tables for row in table.to_pylist() if row["content_languages"] == "por"]
    in_order = [files[row["warc_filename"]][row["warc_record_offset"] :][: row["warc_record_length"]] for row in rows]
    assert fetched(tmp_path / "out") == b"".join(in_order) != b"".join(wanted_of(archives))


def test_streaming_pauses_too_and_reads_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(throttle, "FIRST_PAUSE", 0.3)
    monkeypatch.setattr(warc, "STREAMED_BLOCK_BYTES", 1000)
    files, firewall = crawl_files([[("por", page("pt", n)) for n in range(16)]]), Firewall(4, 10, 0.2)
    with unreliable(files, lambda path: None if firewall.blocks else firewall(path)) as (server, sent):
        flags = {"server": server, "lid_model": LID_MODEL, "language": "pt", "no_url_filter": True}
        assert "All tasks pause" in run(EXTRACT, **QUICK, **flags, output=tmp_path / "out")
    assert len(records(tmp_path / "out")) == 16
    assert max(size for _, size in sent) <= 8192
    assert archive_bytes(sent) == 1 + len(next(iter(files.values())))  # the first byte, for its size


def test_a_mirror_without_ranges_is_streamed_whole(tmp_path):
    files = crawl_files([[("por", page("pt", n)) for n in range(3)]])
    with unreliable(files, lambda path: "no ranges") as (server, _):
        flags = {"server": server, "lid_model": LID_MODEL, "language": "pt", "no_url_filter": True}
        run(EXTRACT, **QUICK, **flags, output=tmp_path / "out")
    assert len(records(tmp_path / "out")) == 3


if __name__ == "__main__":
    main(__file__)
