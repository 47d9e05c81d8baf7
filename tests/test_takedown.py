"""Taking listed documents out of a corpus, and tracing them through a project."""

import gzip
import json
import shutil
from unittest.mock import patch

import pytest
from transformers import AutoTokenizer

from llm_foundry.distributed.dataloader.batches import PretrainingDataLoader
from llm_foundry.shared.tokens.dataset import open_dataset

from helpers import (
    ENCODE,
    EXPORT,
    MINHASH,
    PACK,
    SPLIT,
    TRAIN,
    as_released,
    documents,
    ids,
    jsonl,
    main,
    manifest,
    records,
    refused,
    run,
    snapshot,
    write,
)
from release_helpers import unpack_outputs
from training_helpers import run_flags

TAKEDOWN, CONVERT = "tools/takedown", "data/formatting/convert"
URLS = [
    "https://www.example.com/a/",
    "http://example.com/a,b?p=1&utm_source=x",
    "https://example.com/ab",
    "https://example.com/",
    "https://blog.café.pt/x",
    "https://notcafé.pt/x",
    "https://forum.org/ann/1",
    "https://forum.org/anna",
    None,
]
PAGES = [row | {"url": url} for row, url in zip(documents(len(URLS), sentences=2), URLS, strict=True)]
LISTED = ["http://example.com/a#top", "example.com/a,b/?p=1", "xn--caf-dma.pt", "forum.org/ann/*", "https://gone.org/1"]
SAVED = {
    "plain.txt": "\n".join(LISTED).encode(),
    "notepad.txt": "\r\n".join(["Pages to take down", "# from a letter", "", *LISTED, ""]).encode("utf-16"),
    "column.csv": "\r\n".join(["URL", *LISTED]).encode("utf-8-sig"),
    "no-header.csv": "\n".join(f'"{url}",' for url in LISTED).encode(),
    "excel.csv": "\r\n".join(
        [
            "sep=;",
            "Links to remove;;",
            "Asked by;Page URL;Note",
            *(f'a@b.org;{url};"see\nthe link"' for url in LISTED),
            ";;",
        ]
    ).encode("utf-8-sig"),
    "sheet.tsv.gz": gzip.compress("\n".join(["id\turl", *(f"7\t {url} " for url in LISTED)]).encode()),
}


def take_down(folder, **flags):
    return run(TAKEDOWN, **{"output": folder / "out", "workers": 1} | flags)


def trace(folder, **flags):
    lines = [json.loads(line) for line in take_down(folder, json=True, **flags).splitlines() if line.startswith("{")]
    return {line["name"]: line["documents"] or line["verdict"] for line in lines}


@pytest.mark.parametrize("name", SAVED)
def test_a_list_as_people_save_it_removes_its_pages_and_no_others(tmp_path, name):
    printed = take_down(tmp_path, input=write(tmp_path / "a.jsonl", PAGES), urls=write(tmp_path / name, SAVED[name]))
    assert ids(records(tmp_path / "out")) == [f"doc-{number}" for number in (2, 3, 5, 7, 8)]
    assert [row["metadata"]["entries"] for row in records(tmp_path / "out", "rejected")] == [[it] for it in LISTED[:4]]
    assert (tmp_path / "out/unmatched.txt").read_text() == "https://gone.org/1\n"
    assert "1 of 5 entries matched nothing" in printed and "1 records have no 'url'" in printed


def test_domains_and_ids_go_and_nothing_of_their_text_stays(tmp_path):
    rows = [*PAGES, {"id": "<urn:uuid:1>", "text": "secret", "title": "secret"}, *documents(20, "more", 1)]
    source = write(tmp_path / "a.jsonl", jsonl(rows) + b'{"url": "http://example.com/c", "text": "secret" oops}\n')
    lists = {"domains": b"https://www.Example.com/\n", "ids": b"Note,Document ID\nx,urn:uuid:1\n,doc-8\n,doc-80\n"}
    take_down(tmp_path, input=source, **{flag: write(tmp_path / f"{flag}.csv", it) for flag, it in lists.items()})
    counts = manifest(tmp_path / "out")["counts"]
    assert (counts["rejected"], counts["unmatched_entries"]) == ({"malformed": 1, "takedown": 6}, 1)
    files = snapshot(tmp_path / "out")
    stored = b"".join(gzip.decompress(it) if name.endswith(".gz") else it for name, it in files.items()).decode()
    assert [text for text in ("secret", *(row["text"][:30] for row in PAGES)) if text in stored] == [
        row["text"][:30] for row in PAGES[4:8]
    ]


def test_a_route_is_one_page_of_its_site(tmp_path):
    urls = [
        "https://a.org/#/1",
        "https://a.org/#/2",
        "https://a.org/",
        "https://b.org/x#!1",
        "https://c.org/1?msclkid=7",
    ]
    source = write(tmp_path / "a.jsonl", [{"id": url, "text": url, "url": url} for url in urls])
    take_down(tmp_path, input=source, urls=write(tmp_path / "list.txt", b"a.org/#/1\nb.org/x\nc.org/1\n"))
    assert ids(records(tmp_path / "out")) == urls[1:3]


def test_a_home_page_is_not_silently_taken_for_its_site(tmp_path):
    flags = {"input": write(tmp_path / "a.jsonl", PAGES), "urls": write(tmp_path / "list", b"https://example.com")}
    assert "give them to --domains: https://example.com" in take_down(tmp_path, **flags)
    assert ids(records(tmp_path / "out", "rejected")) == ["doc-3"]


def test_subsets_stay_and_another_list_is_another_job(tmp_path):
    rows = [row | {"lang": "ab"[number % 2]} for number, row in enumerate(PAGES)]
    run("data/formatting/stratify", input=write(tmp_path / "a.jsonl", rows), output=tmp_path / "both", by="lang")
    flags = {"input": tmp_path / "both", "ids": write(tmp_path / "ids.txt", b"doc-0")}
    take_down(tmp_path, **flags)
    assert manifest(tmp_path / "out")["counts"]["subsets"] == {"a": 4, "b": 4}
    write(flags["ids"], b"doc-1")
    assert "another job" in refused(TAKEDOWN, **flags, output=tmp_path / "out")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no entry"),
        (b"a.org/1\nplease hurry\n", "line 2"),
        (b"a.org/1 https://a.org/2\n", "line 1"),
        (b"ana@a.org\n", "line 1"),
        (b"Ana,a.org/1\n", "Add a header"),
        (b"original url,copy url\na.org/1,b.org/1\n", "Rename the one"),
        (b'url,note\n"a.org/1,x\na.org/2,y\n', "a quote"),
        (b"a.org/1\n", "No record has a field 'url'"),
    ],
)
def test_a_list_that_would_remove_too_little_is_refused(tmp_path, content, message):
    flags = {"input": write(tmp_path / "a.jsonl", documents(2)), "output": tmp_path / "out", "workers": 1}
    assert message in refused(TAKEDOWN, **flags, urls=write(tmp_path / "list.csv", content))
    assert not (tmp_path / "out/manifest.json").exists()


@pytest.fixture(scope="module")
def project(tmp_path_factory, prepared):
    """A run from pages to a model that saw a part of the rows. Returns its folder, and the pages' texts that it saw."""
    root = tmp_path_factory.mktemp("project")
    pages = [row | {"url": f"https://site{n % 2}.org/{n}"} for n, row in enumerate(documents(40, sentences=1))]
    write(root / "raw/0.jsonl", pages[:15])
    write(root / "raw/1.jsonl", [*pages[15:], pages[1] | {"id": "mirrored", "url": "https://mirror.org/1"}])
    run(MINHASH, input=root / "raw", output=root / "unique", language="en")
    parser = b"def parse(record, config):\n    return {'id': 'new' + record['id'], 'text': record['text'].upper()}\n"
    run(CONVERT, input=root / "unique", output=root / "rewritten", parser=write(root.parent / "upper.py", parser))
    run(
        CONVERT,
        input=write(root / "b.jsonl", [*documents(5, "other"), {"id": "doc-3", "text": "x"}]),
        output=root / "other",
    )
    run(ENCODE, input=root / "unique", output=root / "tokens", tokenizer=prepared / "tok")
    run(SPLIT, input=root / "tokens", output=root / "split", validation=8)
    run(PACK, input=root / "split/train", output=root / "train", seq_len=64)
    run(PACK, input=root / "split/validation", output=root / "held", seq_len=16, materialize=True)
    run(EXPORT, input=root / "train", output=root / "rows.jsonl")
    batches, get_batch = {}, PretrainingDataLoader.get_batch

    def watched(loader, step):
        batches[step] = loader.stream.get_rows(step)
        return get_batch(loader, step)

    with patch.object(PretrainingDataLoader, "get_batch", watched):
        flags = run_flags(prepared, root, max_steps=2, per_device_train_batch_size=4)
        run(TRAIN, **flags | {"datasets": root / "train", "validation": root / "held"})
    tokenizer, by_text = AutoTokenizer.from_pretrained(prepared / "tok"), {row["text"]: row["id"] for row in pages}

    def decode(rows):
        return {by_text[tokenizer.decode(piece[:-1])] for row in rows for piece in row}

    seen = decode(open_dataset(str(root / "train")).row(row) for step in (1, 2) for _, row in batches[step])
    return root, seen, decode(open_dataset(str(root / "split/validation")).rows())


def test_a_trace_names_the_outputs_that_really_have_the_documents(project, tmp_path):
    root, seen, held = project
    odd = {f"doc-{number}" for number in range(1, 40, 2)}
    listed = write(tmp_path / "list.txt", b"site1.org")
    with patch("llm_foundry.tools.takedowns.searching.BLOCK", 3):
        found = trace(tmp_path, input=root / "unique", urls=listed, project=root)
    assert odd & seen and odd & held and odd - seen - held
    assert found == {
        "unique": sorted(odd),
        "unique/rejected": ["mirrored"],
        "rewritten": "descends",
        "other": "has none",
        "tokens": sorted(odd),
        "split/train": sorted(odd - held),
        "split/validation": sorted(odd & held),
        "train": sorted(odd - held),
        "held": sorted(odd & held),
        "rows.jsonl": sorted(odd - held),
        "model": sorted(odd & seen),
    }


@pytest.mark.full
def test_several_workers_find_the_same(project, tmp_path):
    flags = {"input": project[0] / "raw", "urls": write(tmp_path / "list.txt", b"site1.org"), "project": project[0]}
    alone = trace(tmp_path, **flags)
    with patch("llm_foundry.tools.takedowns.searching._BYTES_PER_WORKER", 1):
        assert trace(tmp_path, **flags, workers=2) == alone


def test_an_id_is_traced_only_in_its_own_corpus_and_a_validation_page_is_not_trained_on(project, tmp_path):
    root, seen, held = project
    unseen = min({f"doc-{number}" for number in range(40)} - seen - held)
    for name, listed in {"held": min(held), "unseen": unseen, "shared": "doc-3"}.items():
        found = trace(
            tmp_path / name, input=root / "unique", ids=write(tmp_path / name / "ids", listed.encode()), project=root
        )
        assert (found["other"], found["train"]) == ("has none", "has none" if listed in held else [listed])
        assert found["model"] == ([listed] if listed in seen else "has none")


def test_a_listed_duplicate_leads_to_the_copy_that_was_kept(project, tmp_path):
    listed = write(tmp_path / "list.txt", b"mirror.org")
    found = trace(tmp_path, input=project[0] / "unique", urls=listed, project=project[0])
    assert (found["unique/rejected"], found["unique"], len(found["tokens"])) == (["mirrored"], ["doc-1"], 1)


def test_a_copy_is_followed_when_it_is_shortened_and_a_shared_id_is_no_trace(tmp_path):
    notice, (first, listed, book) = "This site stores cookies on your computer, as all do.", documents(3, sentences=1)
    texts = {"other": first["text"], "mirror": listed["text"], "listed": listed["text"]}
    pages = [{"id": name, "text": f"{text}\n{notice}", "url": f"https://{name}.org/1"} for name, text in texts.items()]
    sources = [write(tmp_path / "web.jsonl", pages), write(tmp_path / "books.jsonl", [book | {"id": "listed"}])]
    run("data/filters/exact", input=sources, output=tmp_path / "run/distinct")
    run("data/filters/passages", input=tmp_path / "run/distinct", output=tmp_path / "run/trimmed", language="en")
    assert records(tmp_path / "run/trimmed")[1]["text"] == listed["text"]
    found = trace(tmp_path, input=sources, urls=write(tmp_path / "list", b"listed.org/1"), project=tmp_path / "run")
    assert found == {"distinct": ["web:mirror"], "distinct/rejected": ["web:listed"], "trimmed": ["web:mirror"]}


@pytest.mark.parametrize("listed", ["first", "third"])
def test_near_copies_are_found_whichever_of_them_minhash_kept(tmp_path, listed):
    text, other = (row["text"] for row in documents(2, sentences=30))
    texts = {"first": text, "second": f"{text} More.", "third": f"{text} Less.", "a": other, "b": f"{other} More."}
    source = write(
        tmp_path / "web.jsonl", [{"id": it, "text": texts[it], "url": f"https://{it}.org/1"} for it in texts]
    )
    run(CONVERT, input=source, output=tmp_path / "run/all")
    run(MINHASH, input=tmp_path / "run/all", output=tmp_path / "run/unique", language="en", workers=1)
    run(CONVERT, input=tmp_path / "run/unique", output=tmp_path / "run/later")
    found = trace(
        tmp_path, input=source, urls=write(tmp_path / "list", f"{listed}.org".encode()), project=tmp_path / "run"
    )
    kept = {"unique": ["first"], "later": ["first"]}
    assert found == kept | {"all": ["first", "second", "third"], "unique/rejected": ["second", "third"]}


def test_an_id_that_two_sources_have_is_refused_until_it_names_its_source(tmp_path):
    source = write(tmp_path / "a.jsonl", [{"id": 3, "text": name, "source": name} for name in ("news", "blogs")])
    listed = write(tmp_path / "ids.txt", b"3\n")
    assert "blogs:3, news:3" in refused(TAKEDOWN, input=source, ids=listed, output=tmp_path / "out", workers=1)
    take_down(tmp_path, input=source, ids=write(listed, b"news:3\n"))
    assert [row["text"] for row in records(tmp_path / "out")] == ["blogs"]


def test_a_made_up_id_that_a_new_source_has_changed_does_not_bring_its_record_back(tmp_path):
    added, books = (write(tmp_path / name, [{"text": "one"}, {"text": "two"}]) for name in ("a.jsonl", "b.jsonl"))
    listed = write(tmp_path / "ids.txt", b"b.jsonl/00000/1\n")
    run(TAKEDOWN, input=books, ids=listed, output=tmp_path / "first", workers=1)
    assert [row["text"] for row in records(tmp_path / "first")] == ["one"]
    message = refused(TAKEDOWN, input=[added, books], ids=listed, output=tmp_path / "out", workers=1)
    assert "b.jsonl/00000/1 may be b.jsonl/00001/1" in message
    take_down(tmp_path, input=[added, books], ids=write(listed, b"b.jsonl/00001/1\n"))
    assert [row["text"] for row in records(tmp_path / "out")] == ["one", "two", "one"]


def test_a_page_of_statistics_descends_from_the_rejected_documents_that_it_quotes(tmp_path):
    rows = [row | {"score": number} for number, row in enumerate(PAGES)]
    best, source = tmp_path / "run/best", write(tmp_path / "a.jsonl", rows)
    run("data/filters/run_classifier", input=source, output=best, keep_top=0.8)
    run("tools/corpus_stats", input=best, output=tmp_path / "run/stats", language="en")
    assert "doc-0" in (tmp_path / "run/stats/report.html").read_text()
    found = trace(tmp_path, input=best, ids=write(tmp_path / "list", b"doc-0"), project=tmp_path / "run")
    assert found == {"best": "has none", "best/rejected": ["doc-0"], "stats": "descends"}


def test_a_trace_does_not_clear_what_it_cannot_check(project, tmp_path):
    root = shutil.copytree(project[0], tmp_path / "project")
    flags = {"input": root / "unique", "urls": write(tmp_path / "list.txt", b"site1.org"), "project": root}
    take_down(tmp_path, **flags | {"project": None})
    shutil.rmtree(root / "unique")
    found = trace(tmp_path / "again", **flags | {"input": tmp_path / "out"})
    assert {found[name] for name in ("rewritten", "tokens", "split/train", "train", "rows.jsonl", "model")} == {
        "cannot tell"
    }


def test_a_store_without_hashes_is_searched_by_position(project, prepared, tmp_path):
    root = project[0]
    for name, length in (("whole", None), ("windows", 8)):
        flags = {"input": root / "raw", "tokenizer": prepared / "tok", "max_length": length}
        run(ENCODE, **flags, output=tmp_path / "project" / name)
        as_released(tmp_path / "project" / name)
    for name, portion in (("before", "0-50"), ("after", "50-100")):
        run(PACK, input=f"{tmp_path}/project/whole:{portion}", output=tmp_path / "project" / name, seq_len=16)
    listed = write(tmp_path / "ids.txt", b"doc-19\ndoc-20")
    found = trace(tmp_path, input=root / "raw", ids=listed, project=tmp_path / "project")
    assert found == {"whole": ["doc-19", "doc-20"], "windows": "descends", "before": ["doc-19"], "after": ["doc-20"]}


def test_the_first_releases_outputs_are_traced(tmp_path):
    unpack_outputs(root := tmp_path / "released")
    first = records(root / "uncontaminated")[0]["id"]
    found = trace(tmp_path, input=root / "unique", ids=write(tmp_path / "ids.txt", first.encode()), project=root)
    assert [found[name] for name in ("clean", "table", "tokens")] == [[first]] * 3
    assert sorted(map(str, (found["split/train"], found["split/validation"]))) == [str([first]), "has none"]
    assert (found["packed"], found["chat-tokens"]) == (found["split/train"], "has none")
    assert {found[name] for name in ("model", "sft", "merged")} == {"descends"}
    assert found["exported"] == "cannot tell"  # its manifest does not name its run


if __name__ == "__main__":
    main(__file__)
