"""Exact deduplication, its counts in MinHash's cluster sizes, and the sources of deduplicated records."""

import random
from collections import Counter

import numpy as np
import pytest

from llm_foundry.data.filters.duplicates import sources
from llm_foundry.data.filters.repeats import documents as stage
from llm_foundry.data.filters.repeats import firsts, spool
from llm_foundry.shared.stages import runner

from helpers import (
    EXACT,
    MINHASH,
    WORDS,
    call,
    documents,
    ids,
    jsonl,
    main,
    manifest,
    records,
    refused,
    results,
    run,
    snapshot,
    write,
)

SIZE, ID, MINHASH_SIZE = "exact_cluster_size", "exact_cluster_id", "minhash_cluster_size"
QUICK = {"language": "en", "n_grams": 2, "buckets": 3, "hashes_per_bucket": 3}
BOTH = pytest.mark.parametrize(("script", "flags"), [(EXACT, {}), (MINHASH, QUICK)], ids=["exact", "minhash"])


def shrink(monkeypatch):
    """Makes a few documents need several batches, runs, ranges and partitions."""
    monkeypatch.setattr(spool, "_BATCH_RECORDS", 4)
    for name, value in {"RUN_KEYS": 7, "KEYS_AT_ONCE": 10, "MOST_RANGES": 3}.items():
        monkeypatch.setattr(firsts, name, value)


def make_files(folder, seed, names=("0", "1", "2", "3")):
    """Files with copies, near-copies, texts too short for a signature, and a malformed line. Also returns the rows."""
    rng = random.Random(seed)
    lists = [rng.sample(WORDS, 40) for _ in range(8)]
    texts = [" ".join(rng.choice(lists)[rng.randrange(10) :][:30]) for _ in range(40)] + ["", "Sim.", "Sim. ", "sim."]
    paths, rows = [], []
    for name in names:
        part = [{"id": f"{name}-{n}", "text": rng.choice(texts)} for n in range(rng.randint(20, 40))]
        paths.append(write(folder / f"{name}.jsonl", jsonl(part[:3]) + b"no JSON\n" + jsonl(part[3:])))
        rows += part
    return paths, rows


def sizes(output, key=SIZE):
    return [(row["id"], row["metadata"][key]) for row in records(output)]


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(6, 40))])
def test_the_result_is_that_of_a_plain_set_in_the_order_that_was_typed(tmp_path, monkeypatch, seed):
    if seed % 3:
        shrink(monkeypatch)
    files, rows = make_files(tmp_path / "raw", seed, random.Random(seed).sample("0123456789", 4))
    run(EXACT, input=files, output=tmp_path / "out", tasks=1 + seed % 5)
    first, counts = {}, Counter(row["text"] for row in rows)
    for position, row in enumerate(rows):
        first.setdefault(row["text"], position)
    kept, removed = records(tmp_path / "out"), records(tmp_path / "out", "rejected")
    assert kept == [rows[at] | {"metadata": {ID: at, SIZE: counts[text]}} for text, at in first.items()]
    copies = [(row["id"], first[row["text"]]) for at, row in enumerate(rows) if at != first[row["text"]]]
    assert [(row["id"], row["metadata"][ID]) for row in removed if row["metadata"]["reason"] == "duplicate"] == copies
    rejected = {"duplicate": len(copies), "malformed": 4}
    assert manifest(tmp_path / "out")["counts"] == {"read": len(rows) + 4, "written": len(kept), "rejected": rejected}


def test_keys_that_share_either_half_are_told_apart(tmp_path, monkeypatch):
    shrink(monkeypatch)
    monkeypatch.setattr(stage, "xxh3_128_digest", lambda text: np.array(divmod(int(text), 5), "<u8").tobytes())
    texts = [str(number) for number in random.Random(0).choices(range(1, 25), k=80)]
    run(EXACT, input=write(tmp_path / "a.jsonl", [{"text": text} for text in texts]), output=tmp_path / "out")
    assert [(row["text"], row["metadata"][SIZE]) for row in records(tmp_path / "out")] == list(Counter(texts).items())


@pytest.mark.parametrize("seed", range(3))
def test_appending_and_joining_give_what_one_run_gives(tmp_path, monkeypatch, seed):
    if seed:
        shrink(monkeypatch)
    files, _ = make_files(tmp_path / "raw", seed)
    files.append(write(tmp_path / "raw/4.jsonl", files[0].read_bytes().replace(b'"0-', b'"4-')))  # nothing is new
    once, grown, chain = tmp_path / "once", tmp_path / "grown", [tmp_path / f"chain{n}" for n in range(5)]
    run(EXACT, input=files, output=once)
    for number, file in enumerate(files):
        run(EXACT, input=file, output=grown, append=True)
        run(EXACT, input=file, output=chain[number], against=chain[:number] or None)
    assert manifest(grown)["counts"] == manifest(once)["counts"]
    assert [records(grown, part) for part in ("data", "rejected")] == [records(once), records(once, "rejected")]
    assert [name for output in chain for name in ids(records(output))] == ids(records(once))
    before = [snapshot(output) for output in chain]
    for new in (chain[1], chain[1] / "data"):
        assert "join the outputs first" in refused(MINHASH, **QUICK, input=[chain[0], new], output=tmp_path / "near")
    run("data/formatting/convert", input=chain[1], output=tmp_path / "between")
    between = {"input": [chain[0], tmp_path / "between"], "output": tmp_path / "near"}
    assert "join the outputs first" in refused(MINHASH, **QUICK, **between)
    run(EXACT, input=chain, output=tmp_path / "joined")
    assert not any("exact_unjoined" in row["metadata"] for row in records(tmp_path / "joined"))
    run(EXACT, input=chain[1:], output=tmp_path / "later ones")
    run(EXACT, input=[chain[0], tmp_path / "later ones/data"], output=tmp_path / "twice")
    assert sizes(tmp_path / "joined") == sizes(tmp_path / "twice") == sizes(once)
    assert [snapshot(output) for output in chain] == before


def test_an_append_rewrites_only_what_got_copies_and_can_be_dropped_after_a_kill(tmp_path, monkeypatch):
    files, out = [write(tmp_path / f"{n}.jsonl", documents(2, name)) for n, name in enumerate("ab")], tmp_path / "out"
    run(EXACT, input=files, output=out)
    expected, inodes = results(out), [path.stat().st_ino for path in sorted(out.glob("data/*"))]
    more = write(tmp_path / "2.jsonl", documents(1, "b") * 3)

    def interrupt(*_):
        raise KeyboardInterrupt

    for dropped in (True, False):
        with monkeypatch.context() as patch:
            patch.setattr(runner, "_finish", interrupt)
            assert call(EXACT, input=more, output=out, append=True)[0] == 130
        if dropped:
            run(EXACT, input=files, output=out)
            assert results(out) == expected
    run(EXACT, input=more, output=out, append=True)
    assert sizes(out) == [("a-0", 1), ("a-1", 1), ("b-0", 4), ("b-1", 1)]
    assert [path.stat().st_ino in inodes for path in sorted(out.glob("data/*"))] == [True, False]


def test_urls_of_one_page_match_and_a_record_without_one_matches_nothing(tmp_path):
    same = ["https://example.org/é?p=1", "HTTP://WWW.Example.org:80/%C3%A9/?p=1#top", "example.org/é?utm_source=x&p=1"]
    same.append("https://example.org/é?p=1&fbclid=abc")
    others = ["https://example.org/é?p=2", "https://example.org/É?p=1", "https://a.example.org/é?p=1"]
    others += ["https://example.org/#!/one", "https://example.org/#!/two"]
    none = [None, "", " ", "n/a", "unknown", "http://[::1", 7] * 2
    rows = [{"id": f"r{n}", "text": "The same.", "url": url} for n, url in enumerate(same + others + none)]
    source = write(tmp_path / "a.jsonl", [*rows, {"id": "nested", "text": "Other.", "metadata": {"URL": same[0]}}])
    assert "14 record(s) have no URL" in run(EXACT, input=source, output=tmp_path / "urls", by="url")
    assert sizes(tmp_path / "urls") == [("r0", 5), *((row["id"], 1) for row in rows[4:])]
    run(EXACT, input=tmp_path / "urls", output=tmp_path / "texts")
    assert sizes(tmp_path / "texts") == [("r0", len(rows) + 1)]
    run(EXACT, input=source, output=tmp_path / "ids", by="url", url_key="link")
    assert len(records(tmp_path / "ids")) == len(rows) + 1


def test_earlier_counts_add_up_and_other_metadata_stays(tmp_path):
    about = {MINHASH_SIZE: 7, "large": 2**70, "small": 1e-7, "nested": {"a": [None, "é\u2028"]}}
    rows = [{"text": "a", SIZE: 3, **about}, {"text": "a", SIZE: "2"}, {"text": "a", SIZE: None, MINHASH_SIZE: 9}]
    run(EXACT, input=write(tmp_path / "a.jsonl", rows), output=tmp_path / "out")
    assert [row["metadata"] for row in records(tmp_path / "out")] == [about | {SIZE: 6, ID: 0}]
    wrong = write(tmp_path / "b.jsonl", [{"id": "x", "text": "a", SIZE: -1}])
    assert f"Record x has {SIZE} -1" in refused(EXACT, input=wrong, output=tmp_path / "no")


def test_hashes_that_cannot_match_are_refused(tmp_path):
    source, old = write(tmp_path / "a.jsonl", documents(3)), tmp_path / "old"
    run(EXACT, input=source, output=old)
    run(MINHASH, **QUICK, input=source, output=tmp_path / "near")
    flags = {"input": source, "output": tmp_path / "new"}
    assert "made --by text" in refused(EXACT, **flags, against=old, by="url")
    assert "holds no hashes" in refused(EXACT, **flags, against=tmp_path / "near")
    whole = (path := old / "hashes/00000-0.npy").read_bytes()
    path.write_bytes(whole[:-20] + bytes([whole[-20] ^ 1]) + whole[-19:])
    assert "hashes/00000-0.npy is damaged" in refused(EXACT, **flags, against=old)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 10))])
def test_minhash_gives_the_same_cluster_sizes_after_exact_as_alone(tmp_path, seed):
    files, _ = make_files(tmp_path / "raw", seed, "012")

    def minhash(output, inputs, **flags):
        run(MINHASH, **QUICK, input=inputs, output=tmp_path / output, **flags)
        # Texts without a signature are no duplicates to MinHash, so it keeps each of their copies.
        rows = {}
        for row in records(tmp_path / output):
            rows.setdefault(row["text"], (row["id"], row["metadata"][MINHASH_SIZE]))
        return list(rows.values())

    expected, each = minhash("alone", files), [tmp_path / f"exact{number}" for number in range(3)]
    assert max(size for _, size in expected) > 5
    run(EXACT, input=files, output=tmp_path / "all")
    assert minhash("after", tmp_path / "all") == expected
    assert minhash("reused", tmp_path / "all", reuse=tmp_path / "after") == expected
    chain = [tmp_path / f"chain{number}" for number in range(3)]
    for number, (file, output) in enumerate(zip(files, each, strict=True)):
        run(EXACT, input=file, output=output)
        grown = minhash("grown", each[: number + 1], append=True)
        last = minhash(chain[number], output, against=chain[:number] or None)
    assert grown == minhash("joined", chain) == expected
    assert {row for row in last if row[1] > 1} == {row for row in expected if row[1] > 1 and row[0][0] == "2"}


@BOTH
def test_records_of_several_inputs_say_which_they_are_from_and_the_manifest_what_each_lost(tmp_path, script, flags):
    a, b, c = documents(3)
    wiki = write(tmp_path / "wiki.jsonl.gz", [a, b | {"source": "its own"}])
    write(tmp_path / "web/x.jsonl", [a, b, c | {"source": None}])
    once, grown, named = (tmp_path / name for name in ("once", "grown", "named"))
    run(script, **flags, input=[wiki, tmp_path / "web"], output=once)
    assert sizes(once, "source") == [("doc-0", "wiki"), ("doc-1", "its own"), ("doc-2", "web")]
    assert [row["metadata"]["source"] for row in records(once, "rejected")] == ["web", "web"]
    counts = manifest(once)["counts"]
    assert counts["written_by_source"] == {"its own": 1, "web": 1, "wiki": 1}
    assert counts["removed_by_source"] == {"its own": 0, "web": 2, "wiki": 0}
    run("data/formatting/stratify", input=once, output=tmp_path / "apart", by="source")
    assert ids(records(tmp_path / "apart", "data/web")) == ["doc-2"]

    run(script, **flags, input=wiki, output=grown)
    assert "source" not in records(grown)[0]["metadata"]
    run(script, **flags, input=tmp_path / "web", output=grown, append=True)
    assert (records(grown), manifest(grown)["counts"]) == (records(once), counts)

    run(script, **flags, input=[wiki, tmp_path / "web"], output=named, source=["A", "B"])
    assert sizes(named, "source") == [("doc-0", "A"), ("doc-1", "A"), ("doc-2", "B")]
    assert records(named)[1]["metadata"]["source_"] == "its own"
    assert "another job" in refused(script, **flags, input=[wiki, tmp_path / "web"], output=named, source=["A", "C"])
    assert "one for each" in refused(script, **flags, input=wiki, output=tmp_path / "no", source=["A", "B"])
    run(script, **flags, input=[f"{wiki}:0-50", f"{wiki}:50-100"], output=tmp_path / "halves", source=["A", "B"])
    assert sizes(tmp_path / "halves", "source") == [("doc-0", "A"), ("doc-1", "B")]


def test_a_source_loses_what_a_later_append_links_to_an_earlier_document(tmp_path):
    files = [
        write(tmp_path / f"{name}.jsonl", [{"text": " ".join(WORDS[start : start + 40])}])
        for name, start in {"a": 0, "b": 40, "c": 20}.items()
    ]
    flags = {"language": "en", "n_grams": 1, "buckets": 20, "hashes_per_bucket": 1, "output": tmp_path / "out"}
    run(MINHASH, **flags, input=files[:2])
    run(MINHASH, **flags, input=files[2], append=True)
    counts = manifest(tmp_path / "out")["counts"]
    assert counts["written_by_source"] == {"a": 1, "b": 0, "c": 0}
    assert counts["removed_by_source"] == {"a": 0, "b": 1, "c": 1}


def test_the_manifest_stays_small_where_each_record_has_its_own_source(tmp_path):
    rows = [{"text": str(number), "source": f"site{number}.org"} for number in range(300)]
    run(EXACT, input=write(tmp_path / "a.jsonl", rows), output=tmp_path / "out")
    table = manifest(tmp_path / "out")["counts"]["written_by_source"]
    assert (len(table), table["(others)"]) == (101, 200)


@pytest.mark.parametrize(
    ("specs", "names"),
    [
        ("/x/wiki/clean /x/news/clean/ /x/books/data", "wiki/clean news/clean books"),
        ("/x/web/00001.parquet /x/web/train-00002-of-00009.parquet /x/2024 /x/Lei.v2.TXT", "web web 2024 Lei.v2"),
        ("/x/web/**/*.jsonl.gz /x/raw/news-*.jsonl", "web news"),
        ("hf://datasets/owner/name https://me:secret@example.org/a.jsonl?token=secret", "name a"),
    ],
)
def test_an_input_is_named_by_the_end_of_its_path(specs, names):
    assert sources.infer_names(specs.split()) == names.split()


if __name__ == "__main__":
    main(__file__)
