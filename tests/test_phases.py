"""`[[phases]]`: one run with several sources, schedules and row lengths, and what an edit of its config does."""

import json
import math
import random
import shutil
import signal
from copy import deepcopy
from itertools import pairwise
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from llm_foundry.distributed.checkpointing.loader import find_checkpoint
from llm_foundry.distributed.run_config import resolve_config
from llm_foundry.distributed.runs import driver
from llm_foundry.distributed.runs.phase_configs import split_phases
from llm_foundry.distributed.runs.phases import plan_run
from llm_foundry.distributed.train import build_parser
from llm_foundry.distributed.training.schedule import get_lr_factor
from llm_foundry.shared.tokens.dataset import open_dataset
from llm_foundry.shared.utils.errors import UserError

from helpers import (
    ENCODE,
    PACK,
    ROOT,
    TRAIN,
    call,
    documents,
    main,
    manifest,
    read_jsonl,
    refused,
    run,
    start,
    wait_for,
    words_of,
    write,
)
from training_helpers import (
    LLAMA,
    assert_same_run,
    finish_ranks,
    flip_bit,
    history,
    kill_ranks,
    metrics,
    packed,
    random_documents,
    run_flags,
    saved,
    start_ranks,
    weight_bytes,
)

VALIDATE, EXAMPLE = "distributed/validate", ROOT / "distributed/configs/llama-1b-phases.toml"
MODEL = LLAMA | {"max_position_embeddings": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}
YARN = {"rope_type": "yarn", "factor": 2.0}
TRAINING = {"max_steps": None, "lr_scheduler_type": "constant", "warmup_steps": 2, "save_steps": 2}
TRAINING |= {"save_total_limit": 1, "per_device_train_batch_size": 2, "global_batch_tokens": 128, "eval_max_rows": 2}


@pytest.fixture(scope="module")
def data(prepared, build_once):
    """Beside the prepared rows of 32: better ones, and long ones of 64."""

    def build(root):
        for name, length in {"better": 32, "long": 64, "long-validation": 64}.items():
            raw = write(root / f"{name}.jsonl", documents(6, name))
            run(ENCODE, input=raw, output=root / f"{name}-tokens", tokenizer=prepared / "tok")
            run(PACK, input=root / f"{name}-tokens", output=root / name, seq_len=length)

    return build_once("phase-data", build)


@pytest.fixture(scope="module")
def phases(prepared, data):
    mixed = [{"path": str(prepared / "train"), "weight": 1}, {"path": str(data / "better"), "weight": 1}]
    positions = {"max_position_embeddings": 64, "rope_theta": 5000.0, "rope_scaling": YARN}
    return [
        {"steps": 5},
        {"name": "cooldown", "steps": 4, "sources": mixed, "lr_scheduler_type": "linear", "min_lr_rate": 0.1},
        {"name": "long", "steps": 4, "sources": [str(data / "long")], "learning_rate": 1e-3, "warmup_steps": 2}
        | positions,
    ]


@pytest.fixture(scope="module")
def flags_of(prepared, data, phases):
    def flags(folder, listed=phases, model=MODEL, **training):
        own = run_flags(prepared, folder, model, {"phases": listed}, **TRAINING | training)
        return own | {"validation": [prepared / "validation", data / "long-validation"]}

    return flags


@pytest.fixture(scope="module")
def unbroken(flags_of, build_once):
    return build_once("phases", lambda folder: run(TRAIN, **flags_of(folder)))


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


def edited(phases, number, **keys):
    changed = deepcopy(phases)
    changed[number - 1] |= keys
    return changed


def assert_identical(folder, reference):
    assert history(folder) == history(reference)
    assert weight_bytes(folder) == weight_bytes(reference)


def test_three_phases_are_one_run(unbroken, flags_of, tmp_path, prepared):
    assert metrics(unbroken, "step") == list(range(1, 14))
    assert metrics(unbroken, "phase_number") == [1] * 5 + [2] * 4 + [3] * 4
    cooldown = [3e-3 * (1 - 0.9 * done / 4) for done in range(4)]
    expected = [0, 1.5e-3, 3e-3, 3e-3, 3e-3, *cooldown, 3e-4, 6.5e-4, 1e-3, 5.5e-4]
    assert metrics(unbroken, "learning_rate") == pytest.approx(expected)
    assert saved(unbroken) == [5, 9, 13]  # with save_total_limit = 1
    scored = [line for line in history(unbroken) if "eval_loss" in line]
    assert [line["step"] for line in scored] == [2, 4, 5, 6, 8, 9, 10, 12, 13]
    assert [line["step"] for line in scored if any("long-validation" in key for key in line)] == [10, 12, 13]
    found = manifest(unbroken / "model")
    assert [(each["first_step"], each["last_step"]) for each in found["stretches"]] == [(1, 5), (6, 9), (10, 13)]
    assert [each["first"]["step"] for each in found["validation"]] == [2, 10]
    assert len(found["inputs"]) == len(found["mixture"]) == 3
    shared = find_checkpoint(unbroken / "checkpoints").streams[1]
    assert shared.used == [5 * 4, 0]
    finished = flags_of(tmp_path) | {"checkpoint": unbroken / "checkpoints", "output": unbroken / "model"}
    assert "already finished" in run(TRAIN, **finished)


def test_phases_that_change_nothing_give_the_run_without_them(prepared, tmp_path):
    """So the optimizer's state, the schedule and the order of the rows carry over."""
    settings = {"optim": "muon", "max_steps": 9, "eval_steps": 3, "eval_max_rows": 2}
    run(TRAIN, **run_flags(prepared, tmp_path / "plain", **settings))
    run(TRAIN, **run_flags(prepared, tmp_path, LLAMA, {"phases": [{"steps": 3}, {"steps": 6}]}, **settings))
    assert_same_run(tmp_path, tmp_path / "plain", tolerance=0)


def test_the_export_has_the_last_positions_and_the_trainers_logits(flags_of, copy, watch):
    run("distributed/rewind", checkpoint=copy / "checkpoints", to_step=9)
    run(TRAIN, **flags_of(copy))
    stock, objective = AutoModelForCausalLM.from_pretrained(copy / "model"), watch.trainer.objective
    objective.patches.redo()  # the run has put back the stock code
    assert stock.config.max_position_embeddings == 64
    assert stock.config.rope_parameters == YARN | {"rope_theta": 5000.0, "original_max_position_embeddings": 32}
    batch = packed(*random_documents(64))
    with torch.no_grad():
        torch.testing.assert_close(stock(batch.input_ids).logits, objective(batch, objective.compute_logits))
    run("distributed/export", checkpoint=copy / "checkpoints", step=9, output=copy / "before")
    assert json.loads((copy / "before/config.json").read_text())["rope_parameters"] == MODEL["rope_parameters"]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.full)])
def test_a_run_that_is_killed_in_each_phase_has_the_unbroken_runs_losses(ranks, flags_of, unbroken, tmp_path):
    def launch(folder):
        flags = flags_of(folder) | {"set": ["phases.cooldown.strategy=fsdp", f"phases.long.context={ranks}"]}
        return start_ranks(ranks, ROOT / f"{TRAIN}.py", *words_of(**flags)) if ranks > 1 else [start(TRAIN, **flags)]

    def has_logged(step):
        return (path := tmp_path / "model/metrics.jsonl").exists() and f'"step": {step},' in path.read_text()

    for step in (3, 7, 11):
        processes = launch(tmp_path)
        assert wait_for(lambda step=step: has_logged(step), processes[0]), kill_ranks(processes)
        kill_ranks(processes)
        assert processes[0].returncode == -signal.SIGKILL
    finish_ranks(launch(tmp_path))
    if ranks > 1:
        assert_same_run(tmp_path, unbroken)
        finish_ranks(launch(unbroken := tmp_path / "unbroken"))
    assert_identical(tmp_path, unbroken)


@pytest.mark.full
def test_on_other_ranks_every_phase_keeps_its_batch(flags_of, tmp_path, watch):
    run(TRAIN, **flags_of(tmp_path / "one", global_batch_tokens=None))
    watch.stop_at = (7,)
    run(TRAIN, **(flags := flags_of(tmp_path, global_batch_tokens=None)))
    finish_ranks(start_ranks(2, ROOT / f"{TRAIN}.py", *words_of(**flags)))
    assert_same_run(tmp_path, tmp_path / "one")
    assert not (tmp_path / "checkpoints/abandoned-1").exists()


@pytest.mark.full
def test_a_phases_weights_are_freed_before_the_next_is_built(flags_of, tmp_path):
    script = f"""
import gc, sys
sys.path.insert(0, "{ROOT}/tests")
import helpers, torch
helpers.use_this_checkout()
from llm_foundry.distributed.runs import driver

build = driver.build_trainer
def checked(*arguments):
    assert not [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Parameter) and not each.is_meta]
    return build(*arguments)
driver.build_trainer = checked
helpers.run(helpers.TRAIN, *sys.argv[1:])
"""
    flags = flags_of(tmp_path, optim="muon", global_batch_tokens=256)
    words = words_of(**flags, set=["parallel.strategy=ddp", "phases.2.strategy=fsdp"])
    finish_ranks(start_ranks(2, write(tmp_path / "check.py", script.encode()), *words))
    assert saved(tmp_path) == [5, 9, 13]


def test_a_damaged_end_of_a_phase_is_passed_over(flags_of, copy, unbroken, watch):
    run("distributed/rewind", checkpoint=copy / "checkpoints", to_step=9)
    flip_bit(copy / "checkpoints/step-00000009/state/__0_0.distcp")
    run(TRAIN, **flags_of(copy))
    assert min(watch.rows) == 6
    assert_identical(copy, unbroken)


def test_dummy_data_stands_in_for_the_sources_of_all_phases(flags_of, phases, tmp_path):
    run(TRAIN, **flags_of(tmp_path, edited(phases, 3, sources="nowhere"), save_steps=99), dummy_data=16)
    assert metrics(tmp_path, "phase_number")[-1] == 3


def test_stops_in_phases_and_at_their_borders_change_nothing(flags_of, unbroken, tmp_path, watch):
    watch.stop_at = (5, 6, 9)
    for step in watch.stop_at:
        assert f"Saved and stopped at step {step} " in run(TRAIN, **flags_of(tmp_path))
        if step == 5:  # of a phase that has no checkpoint yet
            shown = run("distributed/show_batch", checkpoint=tmp_path / "checkpoints", step=11)
    run(TRAIN, **flags_of(tmp_path))
    assert_identical(tmp_path, unbroken)
    assert shown == run("distributed/show_batch", checkpoint=tmp_path / "checkpoints", step=11) and "/long" in shown


def test_a_changed_later_phase_goes_on_from_the_end_of_the_one_before(flags_of, phases, copy, tmp_path, watch):
    printed = run(TRAIN, **flags_of(copy), set="phases.long.rope_theta=9000.0")
    assert "From step 10 on" in printed and "rope_theta: 5000.0 -> 9000.0" in printed
    assert list(watch.rows) == [10, 11, 12, 13]
    assert find_checkpoint(copy / "checkpoints/abandoned-1").step == 13
    run(TRAIN, **flags_of(tmp_path, edited(phases, 3, rope_theta=9000.0)))
    assert_identical(copy, tmp_path)
    assert manifest(copy / "model")["fingerprint"] == manifest(tmp_path / "model")["fingerprint"]


def test_an_edit_is_stopped_undone_and_cut_off_before_the_export(flags_of, copy, unbroken, watch, monkeypatch):
    watch.stop_at = (11,)
    run(TRAIN, **flags_of(copy), set="phases.long.rope_theta=9000.0")
    watch.stop_at = ()
    run(TRAIN, **flags_of(copy))
    assert_identical(copy, unbroken)
    with monkeypatch.context() as patch:
        patch.setattr(driver, "export_to_output", Mock(side_effect=KeyboardInterrupt))
        assert "same command continues" in call(TRAIN, **flags_of(copy), set="phases.long.rope_theta=7000.0")[1]
    run(TRAIN, **flags_of(copy), set="phases.long.rope_theta=7000.0")
    assert json.loads((copy / "model/config.json").read_text())["rope_parameters"]["rope_theta"] == 7000


def test_a_finished_run_is_not_passed_off_as_another(flags_of, unbroken, prepared, copy, tmp_path):
    branch = flags_of(tmp_path) | {"branch_from": unbroken / "checkpoints", "set": "phases.long.rope_theta=9000.0"}
    assert "has no step left" in refused(TRAIN, **branch)
    plain = run_flags(prepared, copy, MODEL, **TRAINING | {"max_steps": 20})
    assert "belongs to a run with phases" in refused(TRAIN, **plain)


def test_a_phase_is_removed_and_appended_without_training_the_others(flags_of, phases, copy, unbroken, prepared, watch):
    run(TRAIN, **flags_of(copy, phases[:2]) | {"validation": prepared / "validation"})
    assert not watch.rows and metrics(copy, "step")[-1] == manifest(copy / "model")["counts"]["steps"] == 9
    assert json.loads((copy / "model/config.json").read_text())["max_position_embeddings"] == 32
    run(TRAIN, **flags_of(copy))
    assert list(watch.rows) == [10, 11, 12, 13]
    assert weight_bytes(copy) == weight_bytes(unbroken) and metrics(copy) == metrics(unbroken)


def test_an_edit_goes_back_to_the_last_checkpoint_whose_steps_it_leaves_alone(flags_of, phases, copy, data):
    def start_of(listed, **training):
        code, printed = call(TRAIN, **flags_of(copy, listed, **training), dry_run=True)
        return printed.partition("goes back to step ")[2].partition(",")[0] if code == 0 else "refused"

    assert start_of(edited(phases, 1, steps=7)) == "5"
    assert start_of(edited(phases, 2, sources=str(data / "better"))) == "5"
    assert start_of(edited(phases, 2, steps=5)) == "5"  # its decay is slower
    assert start_of(edited(phases, 3, global_batch_tokens=256)) == "9"
    assert start_of([*phases, {"steps": 2}]) == "9"  # which lengthens the last schedule
    assert start_of([*phases, {"steps": 2, "warmup_steps": 1}]) == ""
    assert start_of([*phases, {"steps": 2, "warmup_steps": 1, "context": 2}]) == ""  # more ranks than it began with
    assert start_of(edited(phases, 1, save_steps=3, per_device_train_batch_size=1)) == ""
    assert start_of(edited(phases, 3, rope_theta=5000)) == ""  # the same number
    assert start_of(edited(phases, 1, steps=4)) == start_of(phases, weight_decay=0.2) == "refused"
    assert saved(copy) == [5, 9, 13]


def test_a_changed_first_phase_is_refused_and_a_branch_keeps_its_steps(flags_of, copy, tmp_path, prepared, watch):
    message = refused(TRAIN, **flags_of(copy, learning_rate=1e-3), overwrite=True)
    assert "From step 2 on" in message and "learning_rate: 0.003 -> 0.001" in message and "--branch-from" in message
    branch = flags_of(tmp_path, learning_rate=1e-3) | {"branch_from": copy / "checkpoints/step-00000005"}
    watch.stop_at = (7,)
    for _ in range(2):
        run(TRAIN, **branch)
    assert list(watch.rows) == list(range(6, 14)) and metrics(tmp_path, "learning_rate")[4:6] == [3e-3, 1e-3]
    assert metrics(tmp_path, "step") == list(range(1, 14))


def test_a_run_without_phases_goes_on_in_them_as_a_branch(flags_of, unbroken, prepared, tmp_path):
    run(TRAIN, **run_flags(prepared, tmp_path / "plain", MODEL, **TRAINING | {"max_steps": 5}))
    assert "--branch-from" in refused(TRAIN, **flags_of(tmp_path / "plain"))
    run(TRAIN, **flags_of(tmp_path), branch_from=tmp_path / "plain/checkpoints")
    assert weight_bytes(tmp_path) == weight_bytes(unbroken)


def test_separate_runs_share_a_folder_while_the_first_phase_is_the_same(flags_of, phases, tmp_path, watch):
    watch.stop_at = range(99)
    for listed, folders in ((phases, 1), (edited(phases, 2, steps=9), 1), (edited(phases, 1, rope_theta=7.0), 2)):
        run(TRAIN, **flags_of(tmp_path, listed), separate_runs=True)
        assert len(list((tmp_path / "checkpoints").iterdir())) == folders


def test_other_data_is_no_divergence_and_a_real_one_ends_the_run_at_the_border(flags_of, prepared, data, tmp_path):
    easy = write(tmp_path / "easy.jsonl", [{"text": "a " * 200}])
    run(ENCODE, input=easy, output=tmp_path / "tokens", tokenizer=prepared / "tok")
    run(PACK, input=tmp_path / "tokens", output=tmp_path / "easy", seq_len=32)
    listed = [{"steps": 25}, {"steps": 4, "sources": str(data / "better")}]
    own = {"datasets": tmp_path / "easy", "validation": prepared / "validation"}
    run(TRAIN, **flags_of(tmp_path, listed, learning_rate=3e-2, save_steps=99) | own)
    assert min(metrics(tmp_path)[-4:]) > metrics(tmp_path)[-5] + 3
    listed = [listed[0], {"steps": 4, "learning_rate": 30}, listed[1]]
    code, printed = call(TRAIN, **flags_of(tmp_path, listed, learning_rate=3e-2, save_steps=99) | own)
    assert code == 1 and "jumps from 0.03 to 30" in printed and "diverged" in printed and saved(tmp_path)[-1] == 29


def test_a_dry_run_shows_every_phase_and_set_reaches_them(flags_of, data, tmp_path):
    given = ["phases.1.steps=6", "phases.cooldown.min_lr_rate=0.2", "phases.long.parallel.context=2"]
    given += ["phases.4.steps=3", f"phases.4.sources={data}/better", "phases.4.lr_scheduler_type=constant"]
    printed = run(TRAIN, **flags_of(tmp_path), set=given, dry_run=True)
    assert "Steps 7 to 10, phase 2 (cooldown): 4 rows of 32 tokens, learning rate 0.003 to 0.0012\n" in printed
    assert "Steps 15 to 17, phase 4: 4 rows of 32 tokens, learning rate 0.0002\n" in printed
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("phases.3.max_position_embeddings=48", "In phase 3 (long): The rows have 64 tokens"),
        ("phases.3.sources=nowhere", "In phase 3 (long): nowhere"),
        ("phases.3.global_batch_tokens=96", "In phase 3 (long): training.global_batch_tokens (96)"),
        ("phases.3.rope_scaling.rope_type=yam", "In phase 3 (long): [model] does not describe a model"),
        ("phases.3.rope_scaling=2", "In phase 3 (long): rope_scaling must be a table"),
        ("phases.2.rope_scaling.rope_type=yarn", "In phase 2 (cooldown): These are no valid positions"),
        ("phases.2.rope_scaling.factor=4", "'factor' does nothing without a rope_type"),
        ("phases.3.rope_theta=0", "rope_theta must be a number above 0"),
        ("phases.3.max_position_embeddings=32k", "max_position_embeddings must be a number above 0, not '32k'"),
        ("phases.1.learning_rate=0.1 training.learning_rate=0.2", "would do nothing"),
        ("phases.3.model.rope_theta=9", "rope_theta is given twice"),
        ("phases.3.parallel.context=2", "In phase 3 (long): parallel.context (2) must divide"),
        ("phases.3.rope_teta=1", "Did you mean 'rope_theta'?"),
        ("phases.3.model.hidden_size=64", "unknown key 'hidden_size'"),
        ("phases.3.learning_rate=fast", "learning_rate must be a number"),
        ("phases.2.decay_steps=2", "decay_steps does nothing"),
        ("phases.2.steps=0", "steps must be above 0"),
        ("phases.1.lr_scheduler_type=cosine", "decayed to 0 by the end of phase 1"),
        ("phases.1.sources=other", "no phase would read --datasets"),
        ("phases.5.steps=1", "there is no phase '5'"),
        ("phases.4.learning_rate=1", "phase 4 needs steps"),
        ("training.max_steps=50", "The phases have 13 steps"),
    ],
)
def test_a_mistake_in_any_phase_is_refused_before_the_first_step(given, expected, flags_of, tmp_path):
    assert expected in refused(TRAIN, **flags_of(tmp_path), set=given.split())
    assert not (tmp_path / "checkpoints").exists()


def test_settings_that_a_phase_cannot_keep_are_warned_of(flags_of, phases, data, tmp_path):
    listed = edited(phases, 3, sources=[{"path": str(data / "long"), "epochs": 2}], warmup_steps=9)
    printed = run(TRAIN, **flags_of(tmp_path, listed), limit_epochs=True, dry_run=True)
    assert "shortens no phase" in printed and "warmup of phase 3 (long) covers" in printed
    assert f"epochs of {data}/long, not 2." in printed
    assert "WARNING" not in run(TRAIN, **flags_of(tmp_path), dry_run=True)


def test_either_key_for_recomputation_replaces_the_other(flags_of, tmp_path):
    listed = [{"steps": 3, "gradient_checkpointing_layers": 1}, {"steps": 3, "gradient_checkpointing": True}]
    listed += [{"steps": 3, "gradient_checkpointing": False}, listed[0]]
    configs = split_phases(resolve_config(build_parser().parse(words_of(**flags_of(tmp_path, listed)))))
    assert [each.training.count_recomputed(4) for each in configs] == [1, 4, 0, 1]


def test_more_ranks_that_share_the_last_phases_rows_keep_every_step(flags_of, phases, tmp_path, watch):
    """Without global_batch_tokens, the earlier phases' settings are still meant for the earlier ranks."""
    watch.stop_at = (11,)
    run(TRAIN, **flags_of(tmp_path, global_batch_tokens=None))
    flags = flags_of(tmp_path, edited(phases, 3, context=2, per_device_train_batch_size=1), global_batch_tokens=None)
    assert "goes back to step 9" in run(TRAIN, **flags, dry_run=True)  # which stands for 2 ranks
    assert "goes back" not in run(TRAIN, **flags, set="phases.3.gradient_accumulation_steps=2", dry_run=True)
    configs = split_phases(resolve_config(build_parser().parse(words_of(**flags))))
    plan = plan_run(configs, 4, find_checkpoint(tmp_path / "checkpoints"), None)
    assert plan.first.start.step == 11 and [each.streams[-1].batch_rows for each in plan.phases] == [2, 2, 2]


def test_a_dry_run_refuses_rows_that_a_late_phases_ranks_cannot_share(flags_of, tmp_path):
    flags = flags_of(tmp_path, global_batch_tokens=384)
    assert "In phase 3 (long): parallel.context" in refused(TRAIN, **flags, set="phases.3.context=3", dry_run=True)


def test_the_planners_advice_for_a_phase_changes_no_step(flags_of, copy):
    flags = {"config": flags_of(copy)["config"], "phase": 3, "card": "H100", "gpus": 1, "json": True}
    assert "that phase's --seq-len" in refused("distributed/plan", **flags)
    advice = json.loads(run("distributed/plan", **flags, seq_len=64))["estimates"]["suggested"]["set"]
    assert "phases.3.steps=4" in advice
    assert "goes back" not in run(TRAIN, **flags_of(copy), set=advice, dry_run=True)


def test_the_shipped_example_passes_a_dry_run(prepared, data, tmp_path):
    given = [f"phases.cooldown.sources={data}/better", f"phases.long.sources={data}/long"]
    flags = run_flags(prepared, tmp_path) | {"config": EXAMPLE}
    assert "Steps 20,001 to 21,000, phase 3 (long)" in run(TRAIN, **flags, set=given, dry_run=True)


def test_the_long_context_recipe_packs_no_short_rows_for_a_given_model(base_model, data, tmp_path):
    recipe = ROOT / "tools/recipes/long-context.toml"
    given = [f"model={base_model}", f"input={data}/long.jsonl"]
    printed = run("tools/run", recipe, output=tmp_path, set=given, dry_run=True)
    assert "# packed/train:" in printed and "packed/short" not in printed


def test_the_report_and_the_card_show_the_phases(copy):
    run("tools/report", input=copy, output=copy / "report")
    page = (copy / "report/report.html").read_text()
    assert "From step 10:" in page and "rope_parameters.rope_theta: 100.0 -" in page
    assert "by size, then 1, then 0" in "".join(path.read_text() for path in (copy / "report").rglob("*.md"))


def test_the_curve_has_stock_transformers_losses_by_position(unbroken, data, prepared, tmp_path):
    run("distributed/export", checkpoint=unbroken / "checkpoints", step=9, output=tmp_path / "before")
    flags = {
        "baseline": unbroken / "checkpoints/step-00000009",
        "model": unbroken / "model",
        "output": tmp_path / "out",
    }
    run(VALIDATE, **flags, datasets=data / "long-validation")
    dataset = open_dataset(str(data / "long-validation"))
    whole = [piece.tolist() for index in range(len(dataset)) for piece in dataset.row(index) if len(piece) == 64]
    assert 0 < len(whole) < len(dataset)
    ids, expected = torch.tensor(whole), []
    for folder in (tmp_path / "before", unbroken / "model"):
        logits = AutoModelForCausalLM.from_pretrained(folder)(ids).logits.detach()
        losses = torch.nn.functional.cross_entropy(logits[:, :-1].mT, ids[:, 1:], reduction="none")
        expected += [part.mean().item() for part in losses.split([15, 16, 32], dim=1)]
    lines = read_jsonl(tmp_path / "out/scores.jsonl")
    assert [line["length"] for line in lines] == [16, 32, 64] * 2
    assert [line["loss"] for line in lines] == pytest.approx(expected, abs=1e-5)
    assert (tmp_path / "out/length.png").read_bytes().startswith(b"\x89PNG")
    assert "already finished" in run(VALIDATE, **flags, datasets=data / "long-validation")
    run(PACK, input=prepared / "tokens", output=tmp_path / "short", seq_len=4096)
    assert "fills a row of 4,096" in refused(VALIDATE, **flags, datasets=tmp_path / "short")


def test_learned_positions_cannot_grow(flags_of, phases, tmp_path):
    model = {"model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    listed = [phases[0], {"steps": 1, "max_position_embeddings": 64, "sources": phases[2]["sources"]}]
    assert "learns a vector for each position" in refused(TRAIN, **flags_of(tmp_path, listed, model))


def test_the_rate_never_jumps_unless_a_phase_names_one_without_a_warmup(flags_of, tmp_path):
    rng, checked = random.Random(0), 0
    choices = [{}, {"lr_scheduler_type": "linear"}, {"lr_scheduler_type": "cosine", "min_lr_rate": 0.3}]
    choices += [{"lr_scheduler_type": "constant"}, {"warmup_steps": 50}, {"warmup_steps": 50, "learning_rate": 1e-3}]
    choices += [{"lr_scheduler_type": "warmup_stable_decay", "decay_ratio": 0.5, "min_lr_rate": 0.5}]
    for _ in range(60):
        listed = [{"steps": rng.randint(100, 200)} | rng.choice(choices) for _ in range(4)]
        args = build_parser().parse(words_of(**flags_of(tmp_path, listed, warmup_steps=50, optim="muon")))
        try:
            configs = split_phases(resolve_config(args))
        except UserError as error:
            assert "decayed to 0" in str(error)
            continue
        rates = [
            each.training.learning_rate * get_lr_factor(step, 0, each.training, each.phase)[0]
            for each in configs
            for step in each.phase.steps
        ]
        assert max(abs(after - before) for before, after in pairwise(rates)) <= 3e-3 / 50 * 1.001, listed
        # Muon's rate is the stated one at first, also where the first phase has a learning_rate of its own.
        ratio = 0.02 / configs[0].training.learning_rate
        assert all(math.isclose(c.training.muon_learning_rate / c.training.learning_rate, ratio) for c in configs)
        checked += 1
    assert checked > 30


if __name__ == "__main__":
    main(__file__)
