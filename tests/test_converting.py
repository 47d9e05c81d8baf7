"""convert.py as a tool: shards of a size, PDF files, and reasoning."""

import gzip
import random
import subprocess

import pyarrow.parquet
import pytest

from llm_foundry.data.formatting.conversion import shards

from helpers import (
    CORPUS,
    ROOT,
    call,
    command,
    documents,
    ids,
    main,
    manifest,
    needs_corpus,
    prose,
    read_jsonl,
    records,
    refused,
    results,
    run,
    words_of,
    write,
)

CONVERT = "data/formatting/convert"
MIB = 1 << 20


@pytest.mark.parametrize("parser", ["min_score", "data/formatting/parsers/min_score.py"])
def test_a_shipped_parser_keeps_the_released_fingerprint_when_its_source_is_edited(tmp_path, monkeypatch, parser):
    monkeypatch.chdir(ROOT)
    write(tmp_path / "a.jsonl", [{"id": "a", "text": "Oi", "score": 4}])
    run(CONVERT, input=tmp_path / "a.jsonl", output=tmp_path / "out", parser=parser, parser_config='{"minimum": 3}')
    assert manifest(tmp_path / "out")["fingerprint"] == "e62d4a6ac7ce46516fb3dd21fce6c918"


def noise(count, name):
    """Rows that compress to about 10 kB each."""
    rng = random.Random(name)
    return [{"id": f"{name}-{n}", "text": rng.randbytes(9000).hex(), "metadata": {}} for n in range(count)]


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_small_files_are_joined_and_large_ones_cut_in_order_with_one_schema(tmp_path, kind):
    import datasets

    parts = [noise(3, "a"), noise(230, "b"), noise(2, "c")]
    parts[2][1] = {"id": "chat", "messages": [{"role": "user", "content": "Oi\u2028\r"}], "metadata": {"late": 1}}
    for number, rows in enumerate(parts):
        write(tmp_path / f"in/{number}.jsonl", rows)
    run(CONVERT, input=tmp_path / "in", output=tmp_path / "out", shard_size="1M", format=kind)
    shards, expected = sorted((tmp_path / "out/data").iterdir()), [row for rows in parts for row in rows]
    assert len(shards) == 3
    assert all(0.8 * MIB < path.stat().st_size <= MIB for path in shards[:-1])
    assert not (tmp_path / "out/.foundry/work").exists()
    if kind == "jsonl":
        assert records(tmp_path / "out") == expected
        table = datasets.Dataset.from_json(list(map(str, shards[:2])), cache_dir=str(tmp_path / "cache"))
        assert list(table["id"]) == ids(expected)[: len(table)] != []
        return
    assert len({pyarrow.parquet.read_schema(path).to_string() for path in shards}) == 1
    table = datasets.Dataset.from_parquet(list(map(str, shards)), cache_dir=str(tmp_path / "cache"))
    assert list(table["id"]) == ids(expected)
    run(CONVERT, input=tmp_path / "out", output=tmp_path / "back")
    assert records(tmp_path / "back") == expected


def test_shards_keep_within_a_budget_of_tokens(prepared, tmp_path):
    from transformers import AutoTokenizer

    rng, tokenizer = random.Random(0), AutoTokenizer.from_pretrained(prepared / "tok")
    rows = [{"id": str(n), "text": prose(n, 100 if n == 50 else rng.randint(1, 4))} for n in range(200)]
    flags = {"input": [write(tmp_path / f"{at}.jsonl", rows[at : at + 100]) for at in (0, 100)], "shard_tokens": "2k"}
    assert "needs --tokenizer" in refused(CONVERT, **flags, output=tmp_path / "out")
    assert "either" in refused(CONVERT, **flags, shard_size="1M", output=tmp_path / "out")
    run(CONVERT, **flags, tokenizer=prepared / "tok", output=tmp_path / "out")
    shards = [read_jsonl(path) for path in sorted((tmp_path / "out/data").iterdir())]
    assert [row["id"] for shard in shards for row in shard] == ids(rows)
    sizes = [sum(len(tokenizer.encode(row["text"])) for row in shard) for shard in shards]
    assert [ids(shard) for shard, size in zip(shards, sizes, strict=True) if size > 2000] == [["50"]]
    assert sorted(sizes)[2] > 1500  # all but the last, and the one before the long record
    assert manifest(tmp_path / "out")["counts"]["tokens"] == sum(sizes)
    run(CONVERT, input=tmp_path / "out", shard_tokens="1m", output=tmp_path / "joined")
    assert len(manifest(tmp_path / "joined")["files"]) == 1


def test_pairs_and_conversations_are_cut_by_tokens_too(prepared, tmp_path):
    from transformers import AutoTokenizer

    turns, tokenizer = [{"role": "user", "content": "One"}], AutoTokenizer.from_pretrained(prepared / "tok")
    rows = [
        {"prompt": turns, "chosen": "Two", "rejected": [{"role": "assistant", "content": "Three"}], "token_count": 60},
        {"prompt": "Four", "token_count": 40.0},  # as pandas writes a column with gaps
        {"messages": turns, "token_count": 70},
    ]
    flags = {"input": write(tmp_path / "rows.jsonl", rows), "shard_tokens": 100}
    run(CONVERT, **flags, tokenizer=prepared / "tok", output=tmp_path / "anew")
    counts = [len(tokenizer.encode(text)) for text in ("One\nTwo\nThree", "Four", "One")]
    assert [row["metadata"]["token_count"] for row in records(tmp_path / "anew")] == counts
    assert len(manifest(tmp_path / "anew")["files"]) == 1
    run(CONVERT, **flags, output=tmp_path / "given")
    assert [len(read_jsonl(path)) for path in sorted((tmp_path / "given/data").iterdir())] == [2, 1]


def test_resharding_continues_after_a_full_disk_and_keeps_subsets_apart(tmp_path, monkeypatch):
    for name in "ab":
        write(tmp_path / f"in/{name}.jsonl", [row | {"side": n % 2} for n, row in enumerate(noise(6, name))])
    flags, script = {"input": tmp_path / "in", "by": "side", "shard_size": "1M"}, "data/formatting/stratify"
    run(script, **flags, output=tmp_path / "whole")
    assert list(manifest(tmp_path / "whole")["files"]) == ["data/0/00000.jsonl.gz", "data/1/00000.jsonl.gz"]
    assert ids(records(tmp_path / "whole", "data/1")) == [f"{name}-{n}" for name in "ab" for n in (1, 3, 5)]
    read = shards._Shard.read

    def failing(shard, *rest):
        if shard.name.startswith("data/1"):
            raise OSError(28, "No space left on device")
        return read(shard, *rest)

    with monkeypatch.context() as patched:
        patched.setattr(shards._Shard, "read", failing)
        assert call(script, **flags, output=tmp_path / "out")[0] == 1
    assert "shards: continuing with 1 of 2" in run(script, **flags, output=tmp_path / "out", tasks=2)
    assert results(tmp_path / "out") == results(tmp_path / "whole")
    assert "--append" in refused(script, **flags, output=tmp_path / "out", append=True)


@pytest.mark.full
@needs_corpus
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_real_text_is_resharded_on_slurm(cluster, tmp_path, kind):
    flags = {"input": CORPUS / "text", "output": tmp_path / "out", "shard_size": "2M", "format": kind, "tasks": 2}
    result = cluster.foundry(CONVERT, *words_of(**flags, executor="slurm"))
    assert result.returncode == 0, result.stderr
    print(sizes := [size / (2 * MIB) for size in manifest(tmp_path / "out")["files"].values()])
    assert all(0.75 < size < 1.2 for size in sizes[:-1])
    run(CONVERT, input=tmp_path / "out", output=tmp_path / "back")
    source = [row for path in sorted((CORPUS / "text").iterdir()) for row in read_jsonl(path)]
    assert [(row["id"], row["text"]) for row in records(tmp_path / "back")] == [(r["id"], r["text"]) for r in source]


def pdf(path, *pages, title=None):
    """Write pages of lines with matplotlib, which shares no code with PDFium. A page without lines is a picture."""
    import matplotlib
    from matplotlib.backends.backend_pdf import PdfPages
    from matplotlib.figure import Figure

    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"pdf.fonttype": 42}), PdfPages(path, metadata={"Title": title}) as document:
        for lines in pages:
            page = Figure((4, 2))
            for number, line in enumerate(lines):
                page.text(0.05, 0.8 - 0.1 * number, line)
            if not lines:
                page.figimage([[0, 1], [1, 0]])
            document.savefig(page)
    return path


def test_a_folder_of_pdfs_becomes_records_and_a_scan_is_counted(tmp_path):
    first = pdf(tmp_path / "in/ação.PDF", ["O coração da infor-", "mação, Привет."], [], ["Fim"], title="Título")
    write(tmp_path / "in/more/b.pdf.gz", gzip.compress(first.read_bytes()))
    pdf(tmp_path / "in/scan.pdf", [])
    write(tmp_path / "in/notes.txt", b"Not a PDF.")
    printed = run(CONVERT, input=tmp_path / "in", output=tmp_path / "out", pdf=True)
    assert "scan.pdf: it holds no text; a scan needs OCR" in printed
    one, two = records(tmp_path / "out")
    assert one["text"] == two["text"] == "O coração da informação, Привет.\n\nFim"
    assert one["metadata"] == {"file": "ação.PDF", "title": "Título", "pages": 3, "pages_without_text": 1}
    assert manifest(tmp_path / "out")["counts"] == {"read": 3, "written": 2, "rejected": {"malformed": 1}}

    printed = run(CONVERT, input=tmp_path / "in", output=tmp_path / "plain")
    assert "passed over 3 file(s)" in printed and "convert.py --pdf" in printed and "HTML" not in printed
    assert "convert.py --pdf" in refused(CONVERT, input=first, output=tmp_path / "other")
    for content in (first.read_bytes()[:-40], b"<html>%%EOF"):
        write(tmp_path / "in/cut.pdf", content)
        error = refused(CONVERT, input=tmp_path / "in", output=tmp_path / "other", pdf=True)
        assert "cut.pdf is cut short or damaged" in error
    run(CONVERT, input=tmp_path / "in", output=tmp_path / "other", pdf=True, skip_damaged=True)
    assert manifest(tmp_path / "other")["counts"]["rejected"] == {"damaged_file": 1, "malformed": 1}


def test_a_locked_pdf_is_named(tmp_path):
    key = b"<%s>" % (b"ab" * 32)
    lock = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -1 /O %s /U %s >> /Root" % (key, key)
    path = write(tmp_path / "a.pdf", pdf(tmp_path / "a.pdf", ["Text"]).read_bytes().replace(b"/Root", lock))
    assert "a.pdf: it is locked with a password" in refused(CONVERT, input=path, output=tmp_path / "out", pdf=True)


def test_reasoning_is_exported_under_its_conversations_id(tmp_path):
    def chat(name, *answers):
        turns = [answer if isinstance(answer, dict) else {"content": answer} for answer in answers]
        question = {"role": "user", "content": "<think>Not the assistant's.</think>"}
        return {"id": name, "messages": [each for turn in turns for each in (question, {"role": "assistant"} | turn)]}

    rows = [
        chat("tags", "<think>\nPrimeiro.\n</think>\n\nSim.", "Não.", " <think>Depois.</think>") | {"source": "x"},
        chat("field", {"content": "4", "reasoning_content": "2 + 2"}),
        chat("prefilled", "Hmm.</think>Yes."),
        {"id": "sharegpt", "Conversations": [{"from": "gpt", "value": "<think>Also.</think>"}]},
        chat("none", "<think>\n\n</think>Empty.", "<think>Cut off", "Write <think>this</think> to think."),
    ]
    run(CONVERT, input=write(tmp_path / "a.jsonl", rows), output=tmp_path / "out", parser="reasoning")
    found = records(tmp_path / "out")
    expected = {"tags": "Primeiro.\n\nDepois.", "field": "2 + 2", "prefilled": "Hmm.", "sharegpt": "Also."}
    assert {row["id"]: row["text"] for row in found} == expected
    assert found[0]["metadata"] == {"source": "x", "turns": [1, 5]}
    assert ids(records(tmp_path / "out", "rejected")) == ["none"]
    plain = write(tmp_path / "b.jsonl", [{"text": "Hello."}])
    assert "no messages" in refused(CONVERT, input=plain, output=tmp_path / "other", parser="reasoning")


def test_a_sample_is_drawn_from_every_file_by_text_and_seed_alone(tmp_path):
    def sampled(name, rows, **flags):
        files = [write(tmp_path / name / f"{part}.jsonl", own) for part, own in enumerate(rows)]
        run(CONVERT, input=files, output=tmp_path / name / "out", **{"sample": "20%"} | flags)
        return {row["text"] for row in records(tmp_path / name / "out")}

    news, wiki, more = (documents(200, name, 1) for name in ("news", "wiki", "more"))
    first = sampled("first", [news, wiki])
    assert all(20 < sum(row["text"] in first for row in rows) < 60 for rows in (news, wiki))
    assert manifest(tmp_path / "first/out")["counts"]["rejected"] == {"not_sampled": 400 - len(first)}
    grown = sampled("grown", [more, [{"text": row["text"]} for row in (news + wiki)[::-1]]])
    assert grown - {row["text"] for row in more} == first
    assert sampled("smaller", [news, wiki], sample=0.1) < first != sampled("other", [news, wiki], seed=1)
    assert "drew none" in refused(CONVERT, input=tmp_path / "first/0.jsonl", output=tmp_path / "none", sample=1e-9)


def test_min_sample_raises_the_share_of_a_small_input_alone(tmp_path):
    def sampled(name, **flags):
        run(CONVERT, output=tmp_path / name, **{"input": tmp_path / "first", "workers": 1} | flags)
        return manifest(tmp_path / name)["fingerprint"], {row["text"] for row in records(tmp_path / name)}

    raw, more = write(tmp_path / "a.jsonl", documents(1000, "a", 1)), documents(1000, "b", 1)
    sampled("first", input=raw)
    raised = sampled("raised", sample="0.01%", min_sample=30)
    assert raised == sampled("by-hand", sample="3%")
    assert sampled("capped", sample="0.01%", min_sample=1000) == sampled("five", sample="5%")
    assert sampled("enough", sample="3%", min_sample=10) == raised
    inputs = [tmp_path / "first", write(tmp_path / "b.jsonl", more)]
    assert sampled("grown", input=inputs, sample="0.01%", min_sample=30)[1] - {row["text"] for row in more} == raised[1]
    flags = {"input": raw, "output": tmp_path / "out", "min_sample": 30}
    assert "needs --sample" in refused(CONVERT, **flags)
    assert sampled("counted", input=raw, sample="0.01%", min_sample=30)[1] == raised[1]
    assert "the share must stay" in refused(CONVERT, **flags, sample="1%", append=True)


def test_a_change_to_a_module_that_the_parser_imports_is_noticed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    helper = write(tmp_path / "banned_words.py", b"WORD = 'one'")
    code = b"from banned_words import WORD\ndef parse(row, config): return {'text': row['text'].replace(WORD, '')}"
    flags = {"input": write(tmp_path / "a.jsonl", documents(2)), "parser": write(tmp_path / "parser.py", code)}
    run(CONVERT, **flags, output=tmp_path / "out")
    assert "already finished" in run(CONVERT, **flags, output=tmp_path / "out")
    write(helper, b"WORD = 'other'")
    again = subprocess.run(command(CONVERT, **flags, output=tmp_path / "out"), capture_output=True, text=True)
    assert (again.returncode, "the module banned_words" in again.stderr) == (2, True)


if __name__ == "__main__":
    main(__file__)
