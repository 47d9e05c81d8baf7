"""gpu_check.py on the CPU. Speeds are its to report, and are never asserted here."""

import json

import pytest

from llm_foundry.distributed.dataloader.documents import Documents
from llm_foundry.tools.benchmarks.gpu import correctness, energy, fixtures, generation, runner, speed
from llm_foundry.tools.benchmarks.gpu.results import CheckResult, add_ratios, format_report

from helpers import call, main, refused, run
from training_helpers import WORLD

CHECK = "tools/benchmarks/gpu_check"


def findings(folder):
    return {each["name"]: each for each in json.loads((folder / "report.json").read_text())["findings"]}


def test_the_report_lists_what_ran_and_what_was_skipped(tmp_path, full):
    run(CHECK, output=tmp_path, minutes=30, parts=None if full else ["kernels", "scaling", "rollouts"])
    found = findings(tmp_path)
    assert found["dense, attention: flash_attention_3"]["note"] == "needs a GPU"
    assert found["several ranks"]["status"] == found[runner.ROLLOUTS]["status"] == "skipped"
    assert 0 < found["dense, fp8: rowwise"]["figures"]["error"] < 0.15
    assert "| experts, grouped product: grouped_mm | passed |" in (tmp_path / "report.md").read_text()
    if full:
        assert found[generation.GREEDY]["status"] == "passed"
        assert found["fp8"]["figures"]["ratio_to_trainer"] > 0
        assert {found[name]["status"] for name in [*fixtures.SHALLOW, "experts, compiled"]} == {"passed"}
    assert "earlier check" in refused(CHECK, output=tmp_path)


def test_a_part_that_crashes_or_runs_out_of_time_fails_the_check(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "TASKS", {"kernels": (["kernels"], 1), "speed": (["bf16"], 10_000)})
    monkeypatch.setattr(runner.sys, "executable", str(crash := tmp_path / "crash"))
    crash.write_text('#!/bin/sh\ncase $3 in *kernels) exec sleep 5 ;; esac\necho "illegal memory access"\nexit 134\n')
    crash.chmod(0o755)
    assert call(CHECK, output=tmp_path)[0] == 1
    assert "not finished in time" in findings(tmp_path)["kernels"]["note"]
    assert "status 134: illegal memory access" in findings(tmp_path)["bf16"]["note"]
    assert json.loads((tmp_path / "report.json").read_text())["format_version"] == 1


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


def test_speeds_are_set_against_the_peer_the_targets_and_one_node():
    found = [
        CheckResult("speed", name, "measured", {"tokens_per_second": rate, "mfu": 0.4})
        for name, rate in (("bf16", 44e3), ("Trainer", 22e3))
    ]
    for nodes, rate in ((1, 110), (1, 100), (2, 80)):
        found.append(
            CheckResult("scaling", f"a|b {rate}", "measured", {"nodes": nodes, "tokens_per_second_per_rank": rate})
        )
    add_ratios(found, on_h100=True)
    assert [each.figures["efficiency"] for each in found[2:]] == [1.1, 1, 0.8]
    assert "ratio to trainer 2, share of target 0.8, share of mfu target 0.8" in format_report({}, found)
    assert "| a\\|b 80 |" in format_report({}, found)


@pytest.mark.full
def test_the_template_measures_one_two_and_three_nodes(cluster, tmp_path):
    cluster.succeed("--nodes=3", "tools/slurm/gpu_check.sbatch", "--parts", "scaling", "layouts", "--output", tmp_path)
    worlds = [each["figures"] for each in findings(tmp_path).values() if each["part"] == "scaling"]
    assert [(world["nodes"], world["transport"]) for world in worlds] == [(1, "none"), (2, "gloo"), (3, "gloo")]
    assert worlds[0]["efficiency"] == 1
    assert [each["status"] for each in findings(tmp_path).values() if each["part"] == "layouts"] == ["passed"] * 3


if __name__ == "__main__":
    main(__file__)
