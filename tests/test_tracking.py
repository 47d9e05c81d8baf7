"""The real trackers, offline, across a restart."""

import json
import math
import os
import shutil
import sqlite3
import struct
import subprocess
import time
from unittest.mock import MagicMock

import pytest

from llm_foundry.shared.training import energy, trackers
from llm_foundry.shared.training.tracking_config import TrackingConfig

from helpers import TRAIN, command, main, manifest, run, snapshot, write
from training_helpers import metrics, run_flags

pytestmark = pytest.mark.xdist_group("tracking")

SECRET = "dummy0secret" * 3 + "abcd"
# Python's own connections may go to loopback only, where wandb's helper process listens.
GUARD = b"""
import sys
def guard(event, arguments):
    address = arguments[1] if event == "socket.connect" else arguments if event == "socket.getaddrinfo" else None
    if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "localhost", "::1"):
        print("CONTACTED", address, file=sys.stderr)
        raise OSError("no network")
sys.addaudithook(guard)
"""


@pytest.fixture(scope="module")
def tracked(prepared, tmp_path_factory):
    """A run that logs to step 12, resumes from 10 with another rate, and ends at 15."""
    folder = tmp_path_factory.mktemp("tracked")
    tracking = {"report_to": "trackio", "offline": True, "log_model": True, "carbon_country": "DEU"}
    environment = os.environ | dict.fromkeys(("HF_TOKEN", "WANDB_API_KEY"), SECRET)
    environment |= {
        "HOME": str(folder / "home"),
        "PYTHONPATH": str(write(folder / "guard/sitecustomize.py", GUARD).parent),
    }
    for training in ({"max_steps": 12}, {"max_steps": 15, "learning_rate": 1e-2}):
        flags = run_flags(prepared, folder, sections={"tracking": tracking}, save_steps=10, **training)
        words = command(TRAIN, **flags, wandb_project="trial", wandb_entity="group")
        result = subprocess.run(words, capture_output=True, text=True, env=environment, cwd=folder)
        assert result.returncode == 0, result.stderr
        assert not [word for word in ("WARNING ", "CONTACTED", SECRET) if word in result.stdout + result.stderr], (
            result.stderr
        )
        shutil.rmtree(folder / "checkpoints/step-00000012", ignore_errors=True)
    return folder


def wandb_records(path):
    """Read a .wandb file: LevelDB's log format, behind a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, payload = path.read_bytes(), 7, b""
    while position + 7 <= len(content):
        if (left := -position % 32768) and left < 7:
            position += left
        _, size, kind = struct.unpack_from("<IHB", content, position)
        payload += content[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(payload)
            payload = b""


def test_the_steps_that_ran_twice_have_the_resumed_values(tracked):
    """The trackers are compared with these."""
    assert metrics(tracked, "step") == list(range(1, 16))
    cosine = [1e-2 * (1 + math.cos(math.pi * (done - 4) / 11)) / 2 for done in range(10, 15)]
    assert metrics(tracked, "learning_rate")[10:] == pytest.approx(cosine)


def test_wandb_has_one_run_with_each_step_once(tracked):
    """A tracker discards repeated steps, and an offline restart splits its history."""
    (path,) = (tracked / "checkpoints/tracking/wandb").glob("offline-run-*/*.wandb")
    stored = list(wandb_records(path))
    lines = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in stored
        if record.HasField("history")
    ]
    assert [(line["_step"], line["loss"]) for line in lines] == list(zip(range(1, 16), metrics(tracked), strict=True))
    assert {(record.run.project, record.run.entity) for record in stored if record.HasField("run")} == {
        ("trial", "group")
    }
    (artifact,) = [record.artifact for record in stored if record.HasField("artifact")]
    assert "model.safetensors" in [entry.path for entry in artifact.manifest.contents]


def test_trackio_has_one_run_with_each_step_once(tracked):
    database = sqlite3.connect(tracked / "checkpoints/tracking/trackio/trial.db")
    rows = database.execute("SELECT step, metrics FROM metrics ORDER BY step").fetchall()
    assert [(step, json.loads(values)["loss"]) for step, values in rows] == list(
        zip(range(1, 16), metrics(tracked), strict=True)
    )
    stored = snapshot(tracked / "checkpoints/tracking/trackio").values()
    assert (tracked / "model/model.safetensors").read_bytes() in stored


def test_codecarbon_adds_up_over_the_restart(tracked):
    total = manifest(tracked / "model")
    assert 0 < metrics(tracked, "energy_kwh")[10] < total["energy_kwh"]
    assert 0.1 < total["emissions_kg"] / total["energy_kwh"] < 1  # kg per kWh in Germany


@pytest.mark.parametrize(("own", "kwh"), [(["GPU-b", "GPU-d"], 2 + 8), ([], 0)])
def test_codecarbon_counts_the_jobs_own_gpus_and_no_others(own, kwh, monkeypatch):
    """The driver is a fake, whose four GPUs use 1, 2, 4 and 8 kWh."""
    from codecarbon.core import gpu, gpu_nvidia, hardware_cache

    driver, used = MagicMock(), [0] * 4
    driver.nvmlDeviceGetCount.return_value, driver.nvmlDeviceGetName.return_value = 4, "H100"
    driver.nvmlDeviceGetHandleByIndex = lambda index: index
    driver.nvmlDeviceGetUUID = lambda index: f"GPU-{'abcd'[index]}"
    driver.nvmlDeviceGetTotalEnergyConsumption = lambda index: used[index] * 3.6e9  # in millijoules
    driver.nvmlDeviceGetUtilizationRates.return_value.gpu = 0
    monkeypatch.setattr(gpu_nvidia, "pynvml", driver)
    monkeypatch.setattr(gpu, "PYNVML_AVAILABLE", True)
    monkeypatch.setattr(gpu, "is_nvidia_system", lambda: True)
    monkeypatch.setattr(hardware_cache, "_plans", {})
    meter = energy.EnergyMeter(TrackingConfig(carbon_country="DEU"), own)
    used[:] = 1, 2, 4, 8
    time.sleep(0.1)  # it takes no new reading within 50 ms of the last
    meter.stop()
    assert meter.reading[0] == pytest.approx(kwh, abs=0.1)


def test_a_token_reaches_no_file(tracked):
    assert [name for name, content in snapshot(tracked).items() if SECRET.encode() in content] == []


def test_a_failing_tracker_never_stops_training(prepared, tmp_path, monkeypatch):
    def fail(*_):
        raise ConnectionError("the server is down")

    monkeypatch.setattr(trackers.Wandb, "__init__", fail)
    monkeypatch.setattr(trackers.Trackio, "__init__", lambda *_: None)
    for method in ("log", "log_model", "close"):
        monkeypatch.setattr(trackers.Trackio, method, fail)
    printed = run(TRAIN, **run_flags(prepared, tmp_path, sections={"tracking": {"report_to": ["wandb", "trackio"]}}))
    assert printed.count("the server is down") == 4
    assert len(metrics(tmp_path)) == 20


if __name__ == "__main__":
    main(__file__)
