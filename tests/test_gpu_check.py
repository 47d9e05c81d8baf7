"""gpu_check.py on the CPU. Speeds are its to report, and are never asserted here."""

import json
import os
from dataclasses import replace

import pytest

from llm_foundry.distributed.dataloader.documents import Documents
from llm_foundry.distributed.modeling import fused_loss
from llm_foundry.distributed.modeling.gpu_specs import find_gpu_spec
from llm_foundry.distributed.planner.hardware import Hardware
from llm_foundry.distributed.training import muon
from llm_foundry.shared.utils.errors import FoundryError
from llm_foundry.tools.benchmarks.gpu import correctness, energy, fixtures, generation, operations, runner, speed
from llm_foundry.tools.benchmarks.gpu.results import CheckResult, add_ratios, format_report, run_each
from llm_foundry.tools.benchmarks.peers.launching import run_trainer

from helpers import call, main, refused, run
from training_helpers import WORLD

CHECK = "tools/benchmarks/gpu_check"


def findings(folder):
    return {each["name"]: each for each in json.loads((folder / "report.json").read_text())["findings"]}


def test_the_report_lists_what_ran_and_what_was_skipped(tmp_path, full):
    pythons = {name: os.environ.get(name.upper()) for name in ("torchtitan_python", "olmo_core_python")}
    run(CHECK, output=tmp_path, minutes=30, parts=None if full else ["kernels", "scaling", "rollouts"], **pythons)
    found = findings(tmp_path)
    assert found["dense, attention: flash_attention_3"]["note"] == "needs a GPU"
    assert found["several ranks"]["status"] == found[runner.ROLLOUTS]["status"] == "skipped"
    assert 0 < found["dense, fp8: rowwise"]["figures"]["error"] < 0.15
    assert "| experts, grouped product: grouped_mm | passed |" in (tmp_path / "report.md").read_text()
    assert found["loss, compiled, with a bias and a cap"]["status"] == "passed"
    if full:
        assert found[generation.GREEDY]["status"] == "passed"
        assert found["llama-1b, FP8"]["figures"]["ratio_to_trainer"] > 0
        assert found["qwen3-moe-30b"]["status"] == "measured"
        assert {found[name]["status"] for name in [*fixtures.SHALLOW, "experts, compiled"]} == {"passed"}
    assert "earlier check" in refused(CHECK, output=tmp_path)


@pytest.fixture
def child(tmp_path, monkeypatch):
    """Put a shell script in place of each task's process. Its third argument names the task."""

    def write(lines):
        monkeypatch.setattr(runner.sys, "executable", str(path := tmp_path / "child"))
        path.write_text(f"#!/bin/sh\n{lines}\n")
        path.chmod(0o755)

    return write


def test_a_task_that_crashes_fails_the_check_and_the_next_finds_it_in_the_report(tmp_path, child):
    child(f'cp {tmp_path}/report.md {tmp_path}/earlier.md\necho "illegal memory access"\nexit 134')
    assert call(CHECK, output=tmp_path, parts="speed", configs="llama-1b")[0] == 1
    found = findings(tmp_path)
    assert "status 134: illegal memory access" in found["llama-1b, FP8"]["note"]
    assert "| Trainer | **FAILED** |" in (tmp_path / "earlier.md").read_text()
    assert (found["torchtitan"]["status"], found["torchtitan"]["note"]) == ("skipped", "needs --torchtitan-python")
    assert json.loads((tmp_path / "report.json").read_text())["format_version"] == 1


def test_a_task_that_hangs_fails_and_leaves_time_and_no_process(tmp_path, child):
    child(f"case $3 in *kernels) (sleep 3; touch {tmp_path}/alive) & ;; *llama-50m) exit ;; esac\nsleep 60")
    configs = ["llama-50m", "phi3-3b", "qwen3-8b"]
    with pytest.raises(FoundryError, match="These failed: kernels"):
        runner.GpuCheck(tmp_path, ["kernels", "speed"], 4, configs, [], {}).run()
    assert (tmp_path / "tasks/speed-llama-50m-0.log").exists()
    assert "not finished in time" in findings(tmp_path)["kernels"]["note"]
    assert findings(tmp_path)["qwen3-8b"]["status"] == "skipped"
    assert not (tmp_path / "alive").exists()


def test_a_peers_python_must_be_a_program(tmp_path):
    assert "bin/python" in refused(CHECK, output=tmp_path, torchtitan_python=tmp_path)


def test_a_peer_with_another_model_is_refused(tmp_path):
    (tmp_path / "olmo.json").write_text('{"parameters": 999}')
    with pytest.raises(FoundryError, match="999 parameters in place of 1,000"):
        run_trainer("OLMo-core", tmp_path, 1000, "true")


def test_a_row_that_raises_does_not_end_its_task():
    checks = {"a": lambda _: 1 / 0, "b": lambda title: [CheckResult("models", title, "passed")]}
    assert [each.status for each in run_each("models", checks)] == ["failed", "passed"]


def test_a_config_is_timed_in_the_layout_for_its_card_or_does_not_fit(monkeypatch):
    def measure(gibibytes):
        hardware = Hardware(replace(find_gpu_spec("H100"), gibibytes=gibibytes), 1, 3600, 800)
        monkeypatch.setattr(speed, "detect_hardware", lambda *_: hardware)
        return next(speed.measure_speed(WORLD, "llama-1b"))

    roomy, small = measure(79), measure(1e-4)
    assert roomy.note.startswith("24 row(s) a pass, one GPU, 0 of 2 layers recomputed.")  # a CPU would take 8
    assert (roomy.status, roomy.figures["step_tokens"], small.status) == ("measured", 24 * 64, "skipped")
    assert small.note.startswith("It does not fit 1 x H100")


def test_a_loss_that_keeps_only_its_last_chunks_gradient_is_found(monkeypatch):
    add = fused_loss._add_product
    monkeypatch.setitem(fused_loss.CHUNK_LOGITS, "cpu", 100 * operations.ODD_VOCABULARY)
    monkeypatch.setattr(fused_loss, "_add_product", lambda total, left, right, _: add(total, left, right, True))
    assert next(operations._check_loss(WORLD, None, fused_loss.LogitTransform(), "")).status == "failed"


def test_muon_that_mixes_up_its_matrices_in_bfloat16_is_found(monkeypatch):
    assert next(correctness.check_models(WORLD, "Muon")).status == "passed"
    plain = muon.orthogonalise
    monkeypatch.setattr(muon, "orthogonalise", lambda each: plain(each.flip(0) if each.element_size() == 2 else each))
    assert next(correctness.check_models(WORLD, "Muon")).figures["update_error"] > 1


def test_a_state_that_outlasts_its_document_is_found(monkeypatch):
    """A recurrent state would leak into the next packed document."""
    check = correctness._compare_with_eager
    assert next(check(WORLD, "Mamba-2", "")).status == "passed"
    monkeypatch.setattr(correctness, "verify_model", lambda *_, **__: None)
    monkeypatch.setattr(Documents, "document_ids", property(lambda documents: documents.positions * 0 + 1))
    spoilt = next(check(WORLD, "Mamba-2", ""))
    assert (spoilt.status, spoilt.figures["leak"] > 0) == ("failed", True)


def test_a_meter_that_counts_no_card_fails_the_check(monkeypatch):
    monkeypatch.setattr(energy, "_SECONDS", 1)
    (finding,) = energy.check_energy(WORLD)
    assert finding.status == "failed"


def test_nccls_transports_are_read_from_its_log():
    log = """a:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read
a:1:2 [0] NCCL INFO Channel 01/0 : 7[3] -> 0[0] [receive] via NET/IB/1/GDRDMA
a:1:2 [0] NCCL INFO Channel 02/0 : 3[3] -> 4[0] [send] via NET/IB/0(2)/GDRDMA
a:1:2 [0] NCCL INFO Channel 00 : 0[0] -> 1[1] [send] via NET/Socket/0"""
    assert speed.parse_transports(log) == ["NET/IB/GDRDMA", "NET/Socket", "P2P/CUMEM/read"]


def test_speeds_are_set_against_the_peers_the_targets_and_the_smallest_world_that_fits():
    found = [
        CheckResult("speed", name, "measured", {"tokens_per_second": rate, "mfu": 0.4})
        for name, rate in (("llama-1b", 44e3), ("Trainer", 22e3), ("OLMo-core", 55e3), ("phi3-3b", 11e3))
    ]
    found.append(CheckResult("scaling", "c, 1", "skipped"))
    for name, rate in (("a|b, 1", 100), ("a|b, 4", 72), ("c, 4", 10), ("c, 8", 9)):
        found.append(CheckResult("scaling", name, "measured", {"tokens_per_second_per_rank": rate}))
    add_ratios(found)
    assert [each.figures.get("efficiency") for each in found[5:]] == [None, 0.72, None, 0.9]
    report = format_report({}, found)
    assert "share of mfu target 0.8, ratio to trainer 2, ratio to olmo-core 0.8 |" in report
    assert "efficiency 0.72, share of scaling target 0.8" in report and "| a\\|b, 4 |" in report
    assert report.count("ratio to trainer") == 1


@pytest.mark.full
def test_the_template_measures_one_two_and_three_nodes(cluster, tmp_path):
    words = ["--parts", "scaling", "layouts", "--configs", "mixtral-3b", "--output", tmp_path]
    cluster.succeed("--nodes=3", "tools/slurm/gpu_check.sbatch", *words)
    worlds = [each["figures"] for each in findings(tmp_path).values() if each["part"] == "scaling"]
    assert [world["transport"] for world in worlds] == ["none", "gloo", "gloo"]
    assert {world["step_tokens"] for world in worlds} == {24 * 64}
    assert worlds[2]["efficiency"] > 0
    assert [each["status"] for each in findings(tmp_path).values() if each["part"] == "layouts"] == ["passed"] * 6


if __name__ == "__main__":
    main(__file__)
