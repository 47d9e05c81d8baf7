"""A stage's folder: finished, continued or refused, and never at the cost of someone else's file."""

import errno
import json
import os
import shutil

import pytest

from llm_foundry.shared.stages.lock import lock_output
from llm_foundry.shared.stages.output_dir import OutputDir

from helpers import (
    BPE,
    MINHASH,
    QUALITY,
    call,
    documents,
    ids,
    main,
    manifest,
    records,
    refused,
    results,
    run,
    snapshot,
    write,
)


@pytest.fixture
def raw(tmp_path):
    for name in "abc":
        write(tmp_path / "raw" / f"{name}.jsonl", [*documents(3, name), {"id": f"{name}-short", "text": "No."}])
    return tmp_path / "raw"


def quality(raw, out, how=run, **flags):
    return how(QUALITY, **{"input": raw, "output": out, "language": "en"} | flags)


def fail_on(monkeypatch, name):
    """Make the disk fill up when a file of this name is written."""
    create = OutputDir.create

    def failing(self, target):
        if target == name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return create(self, target)

    monkeypatch.setattr(OutputDir, "create", failing)


def test_the_manifest_accounts_for_every_record(raw, tmp_path):
    quality(raw, tmp_path / "out")
    found = manifest(tmp_path / "out")
    assert found["format_version"] == 1
    assert found["command"].startswith("data/filters/quality.py --input")
    assert [item["name"] for item in found["inputs"]] == ["a.jsonl", "b.jsonl", "c.jsonl"]
    assert "datatrove" in found["versions"]
    assert (found["counts"]["read"], found["counts"]["written"]) == (12, 9)
    rejected = records(tmp_path / "out", "rejected")
    assert found["counts"]["rejected"] == {rejected[0]["metadata"]["reason"]: 3}
    assert ids(rejected) == ["a-short", "b-short", "c-short"]


@pytest.mark.parametrize(("keep", "kept"), [("all", 50), ("sample", 20), ("none", 0)])
def test_rejections_are_counted_whether_or_not_they_are_kept(tmp_path, keep, kept):
    printed = quality(write(tmp_path / "a.jsonl", [{"text": ""}] * 50), tmp_path / "out", keep_rejected=keep)
    assert manifest(tmp_path / "out")["counts"]["rejected"] == {"empty": 50}
    assert len(records(tmp_path / "out", "rejected")) == kept
    assert "Every document was rejected" in printed
    assert "holds no documents" in quality(tmp_path / "out", tmp_path / "next", refused)


def test_a_finished_stage_does_nothing_also_after_a_move(raw, tmp_path):
    quality(raw, tmp_path / "out")
    before = snapshot(tmp_path / "out")
    shutil.copytree(raw, tmp_path / "moved/input", copy_function=shutil.copyfile)
    (tmp_path / "out").rename(tmp_path / "moved/out")
    assert "already finished" in quality(tmp_path / "moved/input", tmp_path / "moved/out", tasks=5)
    assert snapshot(tmp_path / "moved/out") == before


def test_other_settings_or_inputs_are_refused_by_name(raw, tmp_path):
    quality(raw, tmp_path / "out")
    before = snapshot(tmp_path / "out")
    assert 'text_key: "text" -> "id"' in quality(raw, tmp_path / "out", refused, text_key="id")
    assert "made by data/filters/quality.py" in refused(MINHASH, input=raw, output=tmp_path / "out", language="en")
    write(raw / "b.jsonl", (raw / "b.jsonl").read_bytes().replace(b"b-0", b"b-X"))  # the size stays
    assert "inputs differ: b.jsonl" in quality(raw, tmp_path / "out", refused)
    assert snapshot(tmp_path / "out") == before
    quality(raw, tmp_path / "out", overwrite=True)
    assert "b-X" in ids(records(tmp_path / "out"))


def test_a_failed_write_leaves_no_marker_and_a_rerun_completes_it(raw, tmp_path, monkeypatch):
    inputs, out = snapshot(raw), tmp_path / "out"
    with monkeypatch.context() as patch:
        fail_on(patch, "rejected/00001.jsonl.gz")
        code, printed = quality(raw, out, call, tasks=1)
    assert code == 1
    assert "No space left" in printed
    assert "Traceback" not in printed
    assert len(OutputDir(out).list_markers()) == 1
    assert not (out / "data/00001.jsonl.gz").exists()
    assert snapshot(raw) == inputs

    for part in (out, out / "data", out / "data/00000.jsonl.gz", out.parent / "ou*"):
        assert "unfinished" in refused(MINHASH, input=part, output=tmp_path / "next", language="en")
    assert "unfinished work of another job" in quality(raw, out, refused, text_key="id")
    assert "inputs differ: a.jsonl" in quality([raw / "b.jsonl", raw / "c.jsonl"], out, refused)

    assert "continuing with 2 of 3 units" in quality(raw, out, tasks=7)
    quality(raw, tmp_path / "unbroken")
    assert results(out) == results(tmp_path / "unbroken")


def test_replacing_the_damaged_file_keeps_the_work_done(raw, tmp_path):
    whole = (raw / "c.jsonl").read_bytes()
    write(raw / "c.jsonl", whole[:100])
    quality(raw, tmp_path / "out", refused)
    write(raw / "c.jsonl", whole)
    assert "continuing with 1 of 3 units" in quality(raw, tmp_path / "out")


def test_overwrite_removes_only_what_this_project_wrote(raw, tmp_path):
    out = tmp_path / "out"
    quality(raw, out)
    theirs = ["notes.txt", "data/mine.jsonl.gz", "data/00077.jsonl.gz", "logs/slurm-1.out", "rejected/x/y"]
    for name in theirs:
        write(out / name, b"mine")
    outside = write(tmp_path / "outside.txt", b"mine")
    with (out / ".foundry/written/all").open("a") as ledger:
        ledger.write(f"../outside.txt\n{outside}\n")
    quality(raw / "a.jsonl", out, overwrite=True)
    assert all(path.read_bytes() == b"mine" for path in [outside, *(out / name for name in theirs)])
    assert not (out / "data/00001.jsonl.gz").exists()
    quality(out, tmp_path / "next")
    assert manifest(tmp_path / "next")["counts"]["read"] == 3  # a stage's files are those of its manifest


@pytest.mark.parametrize("name", ["manifest.json", "data/00000.jsonl.gz", "logs/stage.log"])
def test_a_foreign_file_with_one_of_our_names_stops_the_stage(raw, tmp_path, name):
    theirs = write(tmp_path / "out" / name, b'{"mine": true}')
    for _ in range(2):
        assert name in quality(raw, tmp_path / "out", refused, overwrite=True)
    assert theirs.read_bytes() == b'{"mine": true}'


def test_a_copy_without_hidden_files_can_be_overwritten(raw, tmp_path):
    quality(raw, tmp_path / "out")
    shutil.rmtree(tmp_path / "out/.foundry")
    quality(raw / "a.jsonl", tmp_path / "out", overwrite=True)
    assert len(records(tmp_path / "out")) == 3


def test_an_output_never_replaces_its_input(raw, tmp_path):
    quality(raw, tmp_path / "out")
    before = snapshot(tmp_path)
    for source, out in (
        (raw, raw),
        (tmp_path / "out", tmp_path / "out"),
        (tmp_path / "out/rejected", tmp_path / "out"),
    ):
        assert "would change the input" in quality(source, out, refused, overwrite=True)
    assert snapshot(tmp_path) == before
    quality(raw, raw / "inside")
    assert "already finished" in quality(raw, raw / "inside")


def test_a_stage_that_lost_a_file_is_refused_and_can_be_made_again(raw, tmp_path):
    quality(raw, tmp_path / "out")
    whole = results(tmp_path / "out")
    (tmp_path / "out/data/00001.jsonl.gz").unlink()
    assert "00001.jsonl.gz is missing" in quality(tmp_path / "out", tmp_path / "next", refused)
    assert "--overwrite" in quality(raw, tmp_path / "out", refused)
    quality(raw, tmp_path / "out", overwrite=True)
    assert results(tmp_path / "out") == whole


def test_a_newer_format_is_refused(raw, tmp_path):
    quality(raw, tmp_path / "out")
    write(tmp_path / "out/manifest.json", json.dumps(manifest(tmp_path / "out") | {"format_version": 99}).encode())
    assert "format version 99" in quality(tmp_path / "out", tmp_path / "next", refused)
    assert "format version 99" in quality(raw, tmp_path / "out", refused, overwrite=True)


def test_two_jobs_cannot_write_to_one_output(raw, tmp_path):
    (tmp_path / "out/.foundry").mkdir(parents=True)
    with lock_output(tmp_path / "out/.foundry/lock", tmp_path / "out"):
        assert "Another job is writing" in quality(raw, tmp_path / "out", refused, overwrite=True)


def test_append_processes_only_new_files_and_survives_a_failure(raw, tmp_path, monkeypatch):
    out = tmp_path / "out"
    quality(raw, out)
    first = (out / "data/00000.jsonl.gz").stat().st_ino
    write(raw / "0-sorts-first.jsonl", documents(2, "new"))
    with monkeypatch.context() as patch:
        fail_on(patch, "data/00003.jsonl.gz")
        assert quality(raw, out, call, append=True)[0] == 1
    assert "unfinished addition" in quality(raw, out, refused)
    quality(raw, out, append=True)
    assert "already finished" in quality(raw, out, append=True)
    quality(write(tmp_path / "later.jsonl", documents(1, "later")), out, append=True)
    assert ids(records(out))[8:] == ["c-2", "new-0", "new-1", "later-0"]
    assert manifest(out)["counts"]["read"] == 15
    assert (out / "data/00000.jsonl.gz").stat().st_ino == first

    assert "text_key" in quality(raw, out, refused, append=True, text_key="id")
    write(raw / "a.jsonl", documents(1, "edited"))
    assert "a.jsonl differs" in quality(raw, out, refused, append=True)


def test_a_wrong_append_can_be_dropped_or_replaced(raw, tmp_path):
    out = tmp_path / "out"
    quality(raw, out)
    before = results(out)
    wrong = [write(tmp_path / "1.jsonl", documents(1, "wrong")), write(tmp_path / "2.jsonl", [{"body": "a"}])]
    quality(wrong, out, refused, append=True)
    assert "Dropped an unfinished addition" in quality(raw, out)
    assert results(out) == before
    quality(wrong, out, refused, append=True)
    quality(write(tmp_path / "3.jsonl", documents(1, "right")), out, append=True)
    assert ids(records(out))[9:] == ["right-0"]


def test_stages_inside_a_raw_folder_neither_hide_nor_double_its_records(raw, tmp_path):
    write(raw / "web/d.jsonl", documents(1, "d"))
    quality(raw, raw / "web")
    assert manifest(raw / "web")["counts"]["read"] == 13
    quality(raw / "web", raw / "next")
    assert "already finished" in quality(raw, raw / "web")


def test_a_refused_run_leaves_a_users_folder_as_it_was(raw, tmp_path):
    write(tmp_path / "mine/tokenizer.json", b"mine")
    before = snapshot(tmp_path)
    assert "in the way" in refused(BPE, input=raw, output=tmp_path / "mine", vocab_size=320)
    quality(raw / "a.jsonl", raw, refused, text_key="body")
    assert snapshot(tmp_path) == before


def test_four_workers_over_two_folders_with_the_same_names_emit_every_id_once(tmp_path):
    for folder in "xy":
        write(tmp_path / folder / "a.jsonl", documents(4, folder))
        write(tmp_path / folder / "b.jsonl", [{"text": row["text"]} for row in documents(4, f"no-id-{folder}")])
    quality([tmp_path / "x", tmp_path / "y"], tmp_path / "out", tasks=4, workers=4)
    found = ids(records(tmp_path / "out"))
    assert len(found) == len(set(found)) == 16
    assert set(ids(documents(4, "x") + documents(4, "y"))) <= set(found)


if __name__ == "__main__":
    main(__file__)
