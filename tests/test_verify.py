"""tools/verify.py finds any damaged file of a run."""

import json
import random
import shutil

import pytest

from alignment_helpers import SFT, flags_of
from helpers import EXPORT, TRAIN, call, documents, main, manifest, refused, run, write
from training_helpers import run_flags

VERIFY, CONVERT = "tools/verify", "data/formatting/convert"


@pytest.fixture(scope="module")
def whole(prepared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    for name in ("tokens", "train"):
        shutil.copytree(prepared / name, folder / name)
    run("data/tokenization/split", input=folder / "tokens", output=folder / "split", validation=5)
    run(EXPORT, input=prepared / "train", output=folder / "rows.jsonl")
    run(TRAIN, **run_flags(prepared, folder, max_steps=2))
    return folder


def test_one_flipped_bit_in_any_stored_file_is_found_and_named(whole):
    assert "no checksum" not in run(VERIFY, whole)
    stages = [whole / name for name in ("tokens", "train", "split", "model")]
    paths = [stage / name for stage in stages for name in manifest(stage)["files"] if "manifest" not in name]
    paths += [whole / "rows.jsonl", *whole.glob("checkpoints/step-*/state/*")]
    assert {path.suffix for path in paths} >= {".ds", ".index", ".bin", ".safetensors", ".distcp", ".jsonl"}
    rng = random.Random(0)
    for path in paths:
        content = bytearray(before := path.read_bytes())
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        write(path, bytes(content))
        code, printed = call(VERIFY, whole)
        write(path, before)
        assert (code, printed.count("DAMAGED")) == (1, 1) and f"{path} has other bytes" in printed


def test_a_checkpoint_of_either_trainer_is_checked_and_so_is_its_record(whole, base_model, tmp_path):
    run(SFT, **flags_of(SFT, base_model, tmp_path, max_steps=1))
    shutil.copytree(whole / "checkpoints", tmp_path / "checkpoints")
    (tuned,) = tmp_path.glob("model/.foundry/finished/*/checkpoints/step-1")
    assert f"{tuned}: " in run(VERIFY, tmp_path)
    records = [tuned / "checkpoint.json", max(tmp_path.glob("checkpoints/step-*/trainer.json"))]
    for path in [*records, *tuned.glob("tensors/*.distcp")]:
        before = path.read_bytes()
        write(path, before.replace(b'"step": ', b'"step": 1', 1) if path in records else before[::-1])
        edited = call(VERIFY, tmp_path)
        path.unlink()
        for code, printed in (edited, call(VERIFY, tmp_path)):
            assert (code, printed.count("DAMAGED")) == (1, 1) and str(path) in printed
        write(path, before)


def test_an_output_without_checksums_is_checked_as_far_as_it_can_be(tmp_path):
    assert "holds no stage" in refused(VERIFY, tmp_path)
    out = tmp_path / "out"
    run(CONVERT, input=write(tmp_path / "a.jsonl", documents(3)), output=out)
    write(out / "manifest.json", json.dumps({k: v for k, v in manifest(out).items() if k != "checksums"}).encode())
    assert "1 file(s) intact" in run(VERIFY, tmp_path)
    path = out / "data/00000.jsonl.gz"
    write(path, path.read_bytes()[:100] + b"\0\0" + path.read_bytes()[102:])
    assert f"{path} cannot be read" in call(VERIFY, tmp_path)[1]
    path.unlink()
    assert f"{path} is missing" in call(VERIFY, tmp_path)[1]
    write(out / "manifest.json", b"{")
    assert "manifest.json is damaged" in call(VERIFY, tmp_path)[1]
    (out / "manifest.json").unlink()
    assert "unfinished" in run(VERIFY, tmp_path)


if __name__ == "__main__":
    main(__file__)
