"""Files that a later release wrote are refused. Finished stages and results have their tests beside their readers."""

import json
from unittest.mock import patch

import fsspec
import pytest

from llm_foundry.alignment.gym.grading.report import print_report, write_report
from llm_foundry.alignment.training.checkpoints import CheckpointManager
from llm_foundry.shared.models.checkpoints import read_metrics_for_upload, read_record
from llm_foundry.shared.models.new_tokens import read_new_tokens, write_new_tokens
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.training.energy import EnergyTracker
from llm_foundry.shared.training.trackers import TrackedRun
from llm_foundry.shared.training.tracking_config import TrackingConfig
from llm_foundry.shared.training.world import init_world
from llm_foundry.shared.utils.errors import UserError

from helpers import call, documents, jsonl, refused, run, snapshot, write

CONVERT, NEWER = "data/formatting/convert", "has format version 2, and this release reads version 1"


def make_newer(path):
    stored = json.loads(path.read_bytes())
    assert stored["format_version"] == 1
    path.write_text(json.dumps(stored | {"format_version": 2, "new": True}))


@pytest.mark.parametrize("name", ["job.json", "attempt.json"])
def test_unfinished_work_is_neither_continued_nor_replaced(tmp_path, name):
    flags = {"input": write(tmp_path / "rows.jsonl", documents(2)), "output": tmp_path / "out"}
    with patch("llm_foundry.shared.stages.runner._finish", side_effect=OSError(28, "No space left on device")):
        assert call(CONVERT, **flags)[0] == 1
    make_newer(tmp_path / "out/.foundry" / name)
    before = snapshot(tmp_path / "out")
    assert NEWER in refused(CONVERT, **flags)
    assert NEWER in refused(CONVERT, **flags, format="parquet", overwrite=True)
    assert snapshot(tmp_path / "out") == before


def test_an_uploads_list_of_files(tmp_path):
    flags = {"input": write(tmp_path / "rows.jsonl", documents(2)), "output": f"file://{tmp_path}/out"}
    run(CONVERT, **flags)
    (tmp_path / "out/manifest.json").unlink()
    make_newer(tmp_path / "out/.foundry/uploaded.json")
    assert NEWER in refused(CONVERT, **flags)


def test_an_inputs_offline_copy(tmp_path, monkeypatch):
    monkeypatch.setenv("LLM_FOUNDRY_CACHE", str(tmp_path))
    fsspec.filesystem("memory").pipe("/versions/rows.jsonl", jsonl(documents(2)))
    flags = {"input": "memory://versions/rows.jsonl", "output": tmp_path / "out"}
    run(CONVERT, **flags, download_only=True)
    make_newer(next(tmp_path.glob("inputs/*/files.json")))
    assert NEWER in refused(CONVERT, **flags)


def test_checkpoints_and_what_lies_beside_them(tmp_path):
    for name in ("step-1/checkpoint.json", "energy.json", "id-0.json"):
        write(tmp_path / name, [{"format_version": 2}])
    write(tmp_path / "step-1/trainer.json", [{"format_version": 3}])
    for read in (read_record, read_metrics_for_upload):
        with pytest.raises(UserError, match="has format version 3, and this release reads version 2"):
            read(tmp_path / "step-1")
    tracking = TrackingConfig(carbon_country="DEU")
    with init_world(True, 10) as world:
        for read in (
            CheckpointManager(tmp_path).find_newest,
            lambda: EnergyTracker(tracking, world, tmp_path / "energy.json"),
            lambda: TrackedRun({}, tracking, tmp_path).id,
        ):
            with pytest.raises(UserError, match=NEWER):
                read()


def test_the_gyms_report(tmp_path):
    (folder := OutputDir(tmp_path)).prepare()
    write_report(folder, {"rejected": {}})
    make_newer(tmp_path / "report.json")
    with pytest.raises(UserError, match=NEWER):
        print_report(tmp_path)


def test_a_models_new_tokens(tmp_path):
    assert read_new_tokens(tmp_path) == []
    write_new_tokens(tmp_path, [9, 4, 9])
    assert read_new_tokens(tmp_path) == [4, 9]
    make_newer(tmp_path / "new_tokens.json")
    with pytest.raises(UserError, match=NEWER):
        read_new_tokens(tmp_path)
