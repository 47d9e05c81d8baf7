"""The four trainers on two real ranks, under SIGKILL, on Slurm, and with vLLM's place taken by a fake."""

import os
import re
import subprocess
import sys

import pytest

from llm_foundry.alignment.rollouts import engines, node
from llm_foundry.shared.models import vllm_env
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.tools.benchmarks.gpu import rollouts

import fake_vllm
from alignment_helpers import DPO, GRPO, REWARD, SFT, TRAINERS, assert_same_run, flags_of, lines, signalled, unseen
from helpers import ROOT, main, manifest, refused, run, start, wait_for, words_of, write
from training_helpers import kill_ranks, on_ranks, start_ranks

on_one_worker = pytest.mark.xdist_group("alignment")  # so that the ranks start only once
FSDP, LORA = {"parallel": {"strategy": "fsdp"}}, {"lora": {"r": 4}}
QUICK = [(script, "ddp") for script in TRAINERS] + [(SFT, "lora-fsdp")]
CASES = QUICK + [(script, "fsdp") for script in TRAINERS] + [(script, "lora-fsdp") for script in TRAINERS[1:]]
CASES += [(GRPO, "lora-ddp"), (DPO, "precomputed-fsdp"), (DPO, "synced-fsdp"), (SFT, "packed-fsdp")]
CASES += [(SFT, "half-lora-fsdp"), (GRPO, "half-fsdp"), (DPO, "accumulated-fsdp"), (SFT, "accumulated-ddp")]
OPTIONS = {
    "precomputed": {"precompute_ref_log_probs": True},
    "synced": {"sync_ref_model": True, "ref_model_sync_steps": 2},
    "half": {"bf16": True, "gradient_checkpointing": True},
    "accumulated": {"gradient_accumulation_steps": 2},
    "packed": {"packing": True, "max_length": 128},
}


def case_flags(script, layout, model, folder, rows_per_rank=2):
    sections = (FSDP if "fsdp" in layout else {}) | (LORA if "lora" in layout else {})
    options = OPTIONS.get(layout.split("-")[0], {}) | ({"beta": 0.1} if script == GRPO else {})
    # Adam would blow rounding up where a gradient is near zero.
    options |= {"per_device_train_batch_size": rows_per_rank, "adam_epsilon": 1e-4, "eval_steps": 2}
    flags = flags_of(script, model, folder, None, sections, **options)
    # Five rows do not fill the ranks' last batch.
    return flags | {"validation": unseen(script, folder)}


@pytest.fixture(scope="module")
def on_two(base_model, request, tmp_path_factory):
    """Each case runs unbroken, and again with a signal to one rank. All share one launch."""
    root, jobs = tmp_path_factory.mktemp("two"), {}
    stopping = {"hooks": ["signal_aligning_rank"], "notes": {"at": [5]}}
    chosen = [item.callspec.params for item in request.session.items if hasattr(item, "callspec")]
    for script, layout in (case for case in CASES if case in QUICK or {"script": case[0], "layout": case[1]} in chosen):
        for name, place, extra in (
            ("unbroken", "unbroken", {"hooks": ["aligning_shards"]}),
            ("stopped", "broken", stopping),
            ("continued", "broken", {}),
        ):
            flags = case_flags(script, layout, base_model, root / script / layout / place)
            jobs[f"{script} {layout} {name}"] = {"script": script, "flags": flags} | extra
    jobs["shrinking"] = {
        "script": SFT,
        "flags": case_flags(SFT, "lora-fsdp", base_model, root / "shrinking"),
    } | stopping
    with signalled([2]):
        run(REWARD, **case_flags(REWARD, "ddp", base_model, root / "growing", 4))
    jobs["growing"] = {"script": REWARD, "flags": case_flags(REWARD, "ddp", base_model, root / "growing", 4)}
    jobs["bad"] = {"script": DPO, "flags": flags_of(DPO, base_model, root / "bad", [{"text": "a"}])}
    return root, on_ranks(2, root, jobs)


@on_one_worker
@pytest.mark.parametrize(
    ("script", "layout"), [case if case in QUICK else pytest.param(*case, marks=pytest.mark.full) for case in CASES]
)
def test_two_ranks_train_as_one_does_and_continue_after_a_signal(script, layout, on_two, base_model, tmp_path):
    root, outcomes = on_two
    unbroken, stopped, continued = (
        outcomes[f"{script} {layout} {name}"] for name in ("unbroken", "stopped", "continued")
    )
    assert [rank["code"] for rank in unbroken + stopped + continued] == [0] * 6, unbroken[0]["printed"]
    assert "Saved step 5 and stopped, because of a signal to another rank" in stopped[0]["printed"]
    assert [rank["share"] for rank in unbroken] == pytest.approx([0.5 if "fsdp" in layout else 1] * 2, abs=0.02)
    folder = root / script / layout
    assert_same_run(folder / "broken", folder / "unbroken")
    if script == GRPO:  # whose samples depend on the rank that draws them
        unequal = [line for line in lines(folder / "unbroken")[1:] if line["frac_reward_zero_std"] < 1]
        assert len(unequal) > 2
        assert all(line["grad_norm"] > 0 for line in unequal)
    elif "packed" not in layout:  # whose last batch is filled up on two ranks
        run(script, **case_flags(script, layout, base_model, tmp_path, 4))
        keys = ["loss", "grad_norm", "tokens", *(key for key in lines(tmp_path)[0] if key.startswith("eval_"))]
        assert_same_run(folder / "unbroken", tmp_path, 0.03 if "half" in layout else 1e-4, keys)


@on_one_worker
def test_another_number_of_ranks_keeps_the_global_batch_or_is_refused(on_two, base_model):
    root, outcomes = on_two
    assert "Continuing from step 5" in run(SFT, **case_flags(SFT, "lora-fsdp", base_model, root / "shrinking"))
    assert_same_run(root / "shrinking", root / SFT / "lora-fsdp/unbroken", 1e-4, ["loss", "tokens"])
    assert "global batch of 4 does not divide into 2 rank(s) of 4" in outcomes["growing"][0]["printed"]


@on_one_worker
def test_bad_data_ends_every_rank(on_two):
    first, second = on_two[1]["bad"]
    assert (first["code"], second["code"]) == (2, 0)
    assert "nothing to train on" in first["printed"]


@pytest.mark.parametrize(
    ("script", "ranks"),
    [
        (script, ranks) if (script, ranks) == (GRPO, 1) else pytest.param(script, ranks, marks=pytest.mark.full)
        for script in TRAINERS
        for ranks in (1, 2)
    ],
)
def test_a_run_continues_after_sigkill_in_the_middle_of_a_save(script, ranks, base_model, tmp_path):
    def flags(name):
        return flags_of(script, base_model, tmp_path / name, None, FSDP, max_steps=12, save_steps=2)

    words = [ROOT / f"{script}.py", *words_of(**flags("killed"))]
    processes = start_ranks(2, *words) if ranks == 2 else [start(script, **flags("killed"))]
    work = tmp_path / "killed/model/.foundry/work"

    def is_saving_again():
        return any(work.glob("*/checkpoints/step-[468]")) and any(work.glob("*/checkpoints/partial"))

    assert wait_for(is_saving_again, processes[0]), kill_ranks(processes)
    kill_ranks(processes)
    if ranks == 2:
        outcomes = on_ranks(
            2, tmp_path, {name: {"script": script, "flags": flags(name)} for name in ("killed", "whole")}
        )
        printed = outcomes["killed"][0]["printed"]
    else:
        printed = run(script, **flags("killed"))
        run(script, **flags("whole"))
    assert re.search(r"Continuing from step (4|6|8|10)\n", printed)
    assert_same_run(tmp_path / "killed", tmp_path / "whole")


@pytest.mark.full
def test_a_job_on_two_nodes_saves_on_slurms_signal_and_requeues_itself(cluster, base_model, tmp_path):
    flags = flags_of(DPO, base_model, tmp_path, None, FSDP, max_steps=60)
    job = cluster.sbatch("--nodes=2", "alignment/slurm/dpo.sbatch", *words_of(**flags))
    cluster.until(lambda: "step 2, " in cluster.log(job))
    cluster.ask("scancel", "--batch", "--signal=USR1", job)
    code, log = cluster.finish(job)
    assert code == 0 and "Requeueing" in log and "Continuing from step" in log, log
    assert [line["step"] for line in lines(tmp_path)] == list(range(1, 61))
    assert manifest(tmp_path / "model")["global_batch"] == 8


def test_on_a_gpu_a_missing_vllm_is_an_error_unless_it_is_waived(base_model, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_env, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"create_venv\.sh.*--rollouts transformers"):
        engines.add_engine_config({}, "auto", True, 64, [1])
    assert (
        engines.add_engine_config({}, "transformers", True, 64, [1])
        == engines.add_engine_config({}, "auto", False, 64, [1])
        == {}
    )
    flags = flags_of(GRPO, base_model, tmp_path)
    assert "vLLM is not installed" in refused(GRPO, **flags, rollouts="colocate")
    assert "two or more nodes" in refused(GRPO, **flags, rollouts="node")
    assert "nor a URL" in refused(GRPO, **flags, rollouts="vlm")
    monkeypatch.setattr(vllm_env, "find_spec", lambda name: True)
    assert engines.add_engine_config({}, "auto", True, 64, [1])["vllm_mode"] == "colocate"
    assert (
        engines.add_engine_config({}, "http://localhost:1/v1", True, 64, [1])["vllm_server_base_url"]
        == "http://localhost:1"
    )
    with pytest.raises(UserError, match="must divide the 4 GPUs"):
        node.build_server_command({"argv": [], "tensor_parallel": 3}, 4, "localhost")


@pytest.mark.parametrize("fault", ["", *(pytest.param(fault, marks=pytest.mark.full) for fault in ("stale", "raw"))])
def test_the_rollout_check_tells_the_trained_policy_from_another(fault, full, tmp_path, monkeypatch):
    """vLLM can keep old weights, or report probabilities at another temperature."""
    for name, value in (fake_vllm.installed_in(tmp_path / "site") | {"FAKE_VLLM_FAULT": fault}).items():
        monkeypatch.setenv(name, value)
    gap = rollouts.check_rollouts(tmp_path) if full else rollouts.measure_gap(tmp_path, "mixtral")
    assert gap > 2 * rollouts.TOLERANCE if fault else 0 < gap < rollouts.TOLERANCE / 2


@pytest.mark.full
@pytest.mark.parametrize("sections", [FSDP, FSDP | LORA], ids=["fsdp", "lora-fsdp"])
def test_sharded_weights_reach_vllm_whole_after_each_update(sections, base_model, tmp_path, monkeypatch):
    for name, value in fake_vllm.installed_in(tmp_path / "site").items():
        monkeypatch.setenv(name, value)
    flags = flags_of(GRPO, base_model, tmp_path, None, sections, temperature=0.6, learning_rate=3e-2, eval_steps=2)
    flags |= {"rollouts": "colocate", "validation": unseen(GRPO, tmp_path)}
    assert on_ranks(2, tmp_path, {"run": {"script": GRPO, "flags": flags}})["run"][0]["code"] == 0
    assert all(0 < line["sampling/sampling_logp_difference/max"] < 0.1 for line in lines(tmp_path)[1:])


@pytest.mark.full
def test_the_grpo_template_gives_rollouts_the_last_node(cluster, base_model, tmp_path):
    flags = flags_of(GRPO, base_model, tmp_path, max_steps=3, temperature=0.6, learning_rate=3e-2) | {
        "rollouts": "node"
    }
    words = ["--nodes=2", "--gres=gpu:2", "alignment/slurm/grpo.sbatch", *words_of(**flags)]
    variables = fake_vllm.installed_in(tmp_path / "site")
    log = cluster.succeed(*words, env=variables)
    assert "Serving rollouts on node2" in log and "fake vLLM: 2 replicas" in log
    assert manifest(tmp_path / "model")["global_batch"] == 8  # two ranks train
    assert all(0 < line["sampling/sampling_logp_difference/max"] < 0.1 for line in lines(tmp_path))
    assert "Serving" not in cluster.succeed(*words, env=variables)  # it is finished
    write(tmp_path / "site/vllm/entrypoints/cli/main.py", b"raise SystemExit(3)")
    _, log = cluster.finish(cluster.sbatch(*words, "--overwrite", "--seed", 1, env=variables))
    assert "server ended with status 3" in log and "== exit 0" not in log


def test_the_builder_puts_vllm_beside_the_usual_environment_and_grpo_jobs_find_it(tmp_path):
    def shell(*words, **variables):
        variables |= {"LLM_FOUNDRY_VENV": str(tmp_path / "env"), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        return subprocess.run(["bash", *words], cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)

    planned = shell("alignment/slurm/create_venv.sh", "--dry-run").stderr
    assert f"venv --clear {tmp_path}/env-vllm" in planned
    assert re.search(r"pip install --quiet vllm==[\d.]+ --editable \.\[trl,evals,tracking\]\n.*pip check", planned)
    write(tmp_path / "nvidia-smi", b"#!/bin/sh\necho 'Driver Version: 550.54  CUDA Version: 12.4'\n").chmod(0o755)
    assert "this driver stops at 12" in shell("alignment/slurm/create_venv.sh", "--dry-run").stderr
    for name in ("env", "env-vllm"):
        python = f'#!/bin/sh\necho "ran in {name}."\nexec {sys.executable} "$@"\n'
        write(tmp_path / name / "bin/python", python.encode()).chmod(0o755)
    assert "ran in env." in shell("alignment/slurm/grpo.sbatch", "--help").stdout
    write(tmp_path / "env-vllm/.foundry-stack", b"generic-intel\n")
    assert "ran in env-vllm." in shell("alignment/slurm/grpo.sbatch", "--help").stdout
    assert "ran in env." in shell("alignment/slurm/sft.sbatch", "--help").stdout


if __name__ == "__main__":
    main(__file__)
