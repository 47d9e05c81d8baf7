"""Uploads and downloads, by the real client, against a Hub on loopback."""

import json
import random
import re
import shutil
from dataclasses import astuple
from types import SimpleNamespace
from unittest.mock import patch
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
import yaml

from llm_foundry.alignment.base_model import BaseModel
from llm_foundry.alignment.rollouts.rewards import open_reward
from llm_foundry.shared.tokens.dataset import open_dataset
from llm_foundry.shared.utils.errors import FoundryError

from alignment_helpers import SFT, flags_of
from evals_helpers import REPORT, RUN, quiz
from fake_hub import TOKEN, fake_hub, git_hash
from helpers import (
    BPE,
    PACK,
    TRAIN,
    call,
    cut_short,
    documents,
    jsonl,
    main,
    manifest,
    records,
    refused,
    run,
    snapshot,
    write,
)
from model_helpers import COMBINE, RESIZE, TRANSPLANT
from training_helpers import run_flags, weight_bytes

pytestmark = pytest.mark.xdist_group("hub")

UPLOAD, DOWNLOAD, CONVERT = "tools/upload", "tools/download", "data/formatting/convert"
MODEL, DATA = "group/model", "hf://datasets/group/data"


@pytest.fixture
def hub(tmp_path):
    with fake_hub(tmp_path / "hub cache") as started:
        started.page = 4
        yield started


@pytest.fixture(scope="module")
def trained(prepared, tmp_path_factory):
    """A run with checkpoints 1, 2 and 3, of which 2 is a milestone, and the Hub that the trainer uploaded to."""
    folder = tmp_path_factory.mktemp("trained")
    write(folder / "model/notes.txt", b"private notes")
    steps = {"max_steps": 3, "save_steps": 1, "milestone_steps": 2, "warmup_steps": 1}
    with fake_hub(folder / "cache") as hub:
        flags = run_flags(prepared, folder, sections={"tracking": {"hub_model_id": MODEL}}, **steps)
        planned, printed = run(TRAIN, **flags, dry_run=True), run(TRAIN, **flags)
    assert "WARNING" not in printed
    left = [(planned + printed).encode(), *snapshot(folder).values()]
    assert not any(TOKEN.encode() in content for content in left)  # though the run uses the token
    return folder, hub.repos["model", MODEL]


def folder_of(root, files):
    for name, content in files.items():
        write(root / name, content)
    return root


def test_the_fake_agrees_with_the_clients_own_reading_and_hashes(hub, tmp_path):
    """With no code of ours between them."""
    from huggingface_hub import HfApi, errors
    from huggingface_hub.utils import sha

    files = {"a.txt": b"small", "deep/b.safetensors": b"large", **{f"{n}.txt": b"%d" % n for n in range(5)}}
    api = HfApi()
    assert api.create_repo(MODEL, private=True).repo_id == MODEL
    api.upload_folder(repo_id=MODEL, folder_path=folder_of(tmp_path / "in", files))
    api.create_branch(MODEL, branch="a/b")
    assert api.model_info(MODEL).private
    assert api.list_repo_commits(MODEL)[0].commit_id == api.model_info(MODEL).sha
    assert set(api.list_repo_files(MODEL, revision="a/b")) == {*files, ".gitattributes"}
    assert git_hash(b"small") == sha.git_hash(b"small")
    api.snapshot_download(MODEL, revision="a/b", local_dir=tmp_path / "out")
    assert files.items() <= snapshot(tmp_path / "out").items()
    with pytest.raises(errors.RepositoryNotFoundError):
        api.model_info(MODEL, token=False)
    with pytest.raises(errors.RevisionNotFoundError):
        api.model_info(MODEL, revision="none")


def test_the_fakes_limits_are_what_the_client_expects(hub):
    from huggingface_hub.utils import parse_ratelimit_headers

    hub.add(MODEL, private=False)
    hub.anonymous_limits["api"], hub.now = 1, 100
    with urlopen(f"{hub.url}/api/models/{MODEL}"), pytest.raises(HTTPError, match="429") as refusal:
        urlopen(f"{hub.url}/api/models/{MODEL}")
    assert astuple(parse_ratelimit_headers(refusal.value.headers)) == ("api", 0, 200, 1, 300)


def test_checkpoints_take_a_commit_each_and_wait_for_the_next_hour(hub, tmp_path, full):
    hub.limits["commits"] = limit = 128 if full else 4
    for step in (steps := range(1, limit + 3)):
        files = {"model.safetensors": b"%d" % step, "config.json": b"{}", "tokenizer_config.json": b"{}"}
        folder_of(tmp_path / f"run/milestones/step-{step:08d}", files)
    printed = run(UPLOAD, input=tmp_path / "run", checkpoints=True, repo=MODEL)
    assert f"repository commits ({limit} per hour)" in printed and 3600 <= hub.now < 3600 + 300
    repo = hub.repos["model", MODEL]
    assert all(repo.files(f"step-{step}")["model.safetensors"] == b"%d" % step for step in steps)
    assert len(repo.trees) == 1 + len(steps) and hub.count("PUT", "/lfs/") == len(steps)


def test_a_limit_that_never_lifts_ends_an_upload_and_a_trainer_does_not_wait_an_hour(hub, tmp_path):
    from llm_foundry.shared.training import trackers

    hub.limits["commits"], folder = 0, folder_of(tmp_path / "model", {"config.json": b"{}"})
    tracker = trackers.Hub(SimpleNamespace(tracking=SimpleNamespace(hub_model_id=MODEL)))
    with pytest.raises(FoundryError, match="rate limit still holds"):
        tracker.log_model("main", folder, ["config.json"])
    assert 0 < hub.now <= 310
    status, printed = call(UPLOAD, input=folder, repo=MODEL)
    assert status == 1 and "rate limit still holds" in printed and 3600 < hub.now < 5000


def test_a_download_waits_for_the_window_that_the_hub_names(hub, tmp_path):
    hub.add(MODEL, {"a.txt": b"a"})
    hub.now = 280
    hub.use_up("api")
    assert "Waiting 21 s" in run(DOWNLOAD, repo=MODEL, output=tmp_path / "out")
    assert (hub.throttled, (tmp_path / "out/a.txt").read_bytes()) == (1, b"a")


def test_the_trainer_sends_milestones_and_the_model_to_a_private_repository(trained):
    folder, repo = trained
    assert repo.private
    for branch, local in (("step-2", "checkpoints/step-00000002"), ("main", "model")):
        assert repo.files(branch)["model.safetensors"] == (folder / local / "model.safetensors").read_bytes()
        assert {"config.json", "tokenizer.json"} <= repo.files(branch).keys()
        assert not {"notes.txt", "trainer.json", "manifest.json"} & repo.files(branch).keys()


def test_a_repository_without_an_owner_is_refused_before_training(hub, prepared, tmp_path):
    flags = run_flags(prepared, tmp_path, sections={"tracking": {"hub_model_id": "model"}})
    assert "hub_model_id is OWNER/NAME" in refused(TRAIN, **flags)


def test_a_tokenizer_is_pushed_privately_and_loads_from_there(hub, prepared, tmp_path):
    from transformers import AutoTokenizer

    flags = {"input": prepared / "raw", "output": tmp_path / "tok", "vocab_size": 320}
    run(BPE, **flags, push_to_hub="group/tok", dry_run=True)
    assert not hub.requests
    run(BPE, **flags, push_to_hub="group/tok")
    assert hub.repos["model", "group/tok"].private
    assert "manifest.json" not in hub.repos["model", "group/tok"].files()
    run(DOWNLOAD, repo="group/tok", output=tmp_path / "back")
    assert len(AutoTokenizer.from_pretrained(tmp_path / "back")) == 320
    public = hub.add("group/open", private=False)
    assert "is public" in refused(BPE, **flags, push_to_hub="group/open")
    assert not public.files()


def test_a_model_goes_up_privately_once_and_its_folder_stays_as_it_is(hub, trained, tmp_path):
    model = shutil.copytree(trained[0] / "model", tmp_path / "model")
    write(model / "README.md", b"# A model\n")
    before = snapshot(model), sorted(model.rglob("*"))
    planned = run(UPLOAD, input=model, repo=MODEL, dry_run=True)
    assert "will be private" in planned
    assert not hub.writes()
    assert "Left out: logs, manifest.json, notes.txt" in run(UPLOAD, input=model, repo=MODEL)
    repo = hub.repos["model", MODEL]
    assert repo.private
    hidden = (".foundry/", "logs/", "manifest.json", "notes.txt")
    assert repo.files() == {name: content for name, content in before[0].items() if not name.startswith(hidden)}
    assert {line.split(":")[1] for line in planned.splitlines() if line.startswith("  send")} == repo.files().keys()
    assert (snapshot(model), sorted(model.rglob("*"))) == before
    hub.requests.clear()
    assert "main: 0 of" in run(UPLOAD, input=model, repo=MODEL)
    assert not hub.writes()
    for name in ("README.md", "model.safetensors"):  # the size stays, so only a hash can tell
        write(model / name, before[0][name][:-1] + b"!")
    assert "is damaged or was edited" in refused(UPLOAD, input=model, repo=MODEL)
    assert not hub.writes()
    (model / "manifest.json").unlink()  # any other program's model
    shutil.rmtree(model / ".foundry")
    run(UPLOAD, input=model, repo=MODEL)
    assert [repo.files()[name][-1:] for name in ("README.md", "model.safetensors")] == [b"!", b"!"]


def test_only_the_flag_writes_to_a_public_repository_and_nothing_opens_a_private_one(hub, tmp_path):
    card, public, private = write(tmp_path / "a.md", b"a"), hub.add("a/open", private=False), hub.add("a/shut")
    for dry_run in (True, False):
        assert "is public" in refused(UPLOAD, input=card, repo="a/open", dry_run=dry_run)
    assert not hub.writes()
    for name in ("a/open", "a/new"):
        run(UPLOAD, input=card, repo=name, public=True)
    assert public.files() == {"a.md": b"a"}
    assert not hub.repos["model", "a/new"].private
    assert "stays so" in run(UPLOAD, input=card, repo="a/shut", public=True)
    assert private.private


@pytest.mark.parametrize("seed", range(3))
def test_a_broken_upload_continues_and_no_commit_mixes_two_models(hub, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("llm_foundry.shared.utils.hub.FILES_PER_COMMIT", 2)
    old = {f"model-{n}.safetensors": b"old %d" % n for n in range(3)}
    new = {name: b"new" + content for name, content in old.items()}
    files = new | {f"samples/{n}.gz": b"%d" % n for n in range(6)}
    repo, last = hub.add(MODEL, old), random.Random(seed).choice([seed + 1, 3])
    hub.fails = lambda method, path: "/commit/" in path and hub.count("POST", "/commit/") == last
    code, printed = call(UPLOAD, input=folder_of(tmp_path / "in", files), repo=MODEL)
    assert (code, "The same command continues" in printed) == (1, True)
    run(UPLOAD, input=tmp_path / "in", repo=MODEL)
    assert repo.files() == files
    assert hub.count("PUT", "/lfs/") == len(files)
    assert all({name: repo.files(sha)[name] for name in old} in (old, new) for sha in repo.branches["main"][1:])


def test_leftovers_that_would_be_loaded_need_a_decision(hub, tmp_path):
    kept = {"README.md": b"card", "onnx/model.safetensors": b"other", "metrics.jsonl": b"{}"}
    repo = hub.add(MODEL, kept | {"model.safetensors": b"old"})
    new = {"model-00001-of-00001.safetensors": b"new", "model.safetensors.index.json": b"{}"}
    flags = {"input": folder_of(tmp_path / "in", new), "repo": MODEL}
    assert "such as model.safetensors" in refused(UPLOAD, **flags)
    assert "remove main:model.safetensors" in run(UPLOAD, **flags, overwrite=True, dry_run=True)
    assert not hub.writes()
    run(UPLOAD, **flags, overwrite=True)
    assert repo.files() == kept | new
    data = hub.add("group/data", {"data/00001.jsonl.gz": b"old"}, "dataset")
    flags = {"input": write(tmp_path / "00000.parquet", b"new"), "repo": DATA, "path_in_repo": "/data/"}
    assert "such as data/00001.jsonl.gz" in refused(UPLOAD, **flags)
    run(UPLOAD, **flags, append=True)
    assert data.files().keys() == {"data/00000.parquet", "data/00001.jsonl.gz"}


def test_an_earlier_models_template_and_settings_are_leftovers_of_a_whole_model(hub, tmp_path):
    old = dict.fromkeys(["chat_template.jinja", "generation_config.json", "added_tokens.json"], b"old")
    repo, new = hub.add(MODEL, old), dict.fromkeys(["model.safetensors", "tokenizer_config.json"], b"new")
    run(UPLOAD, input=folder_of(tmp_path / "in", new) / "tokenizer_config.json", repo=MODEL, overwrite=True)
    assert "holds 3 file(s)" in refused(UPLOAD, input=tmp_path / "in", repo=MODEL)
    run(UPLOAD, input=tmp_path / "in", repo=MODEL, overwrite=True)
    assert repo.files() == new


def test_an_evaluation_goes_up_with_what_a_report_needs(hub, trained, tmp_path):
    scores = tmp_path / "scores"
    run(RUN, model=f"ours={trained[0] / 'model'}", benchmarks=write(tmp_path / "quiz.jsonl", quiz(20)), output=scores)
    write(scores / "results/of-earlier-weights.json", b"{}")
    run(UPLOAD, input=scores, repo=DATA)
    sent = hub.repos["dataset", "group/data"].files()
    assert sorted(name.split("/")[0] for name in sent) == ["entries", "results", "results", "scores.jsonl"]
    assert not [name for name, content in sent.items() if str(tmp_path.parent).encode() in content]
    run(REPORT, input=folder_of(tmp_path / "back", sent), output=tmp_path / "report")
    (scores / "manifest.json").unlink()
    assert "is unfinished" in refused(UPLOAD, input=scores, repo=DATA)


def test_a_public_evaluation_and_its_report_quote_no_item(hub, trained, tmp_path):
    rows = [row | {"question": f"Secret {number}?"} for number, row in enumerate(quiz(8))]
    models = [f"{name}={trained[0] / 'model'}" for name in "ab"]
    run(RUN, model=models, benchmarks=write(tmp_path / "quiz.jsonl", rows), output=tmp_path / "both/scores")
    run(REPORT, input=tmp_path / "both/scores", compare=["a", "b"], output=tmp_path / "both/report")
    run(UPLOAD, input=tmp_path / "both", repo=DATA, public=True)
    sent = hub.repos["dataset", "group/data"].files()
    assert {"scores/scores.jsonl", "report/report.md"} <= sent.keys()
    assert not sent.keys() & {"report/comparison-1.md", "report/comparison-1.jsonl"}
    assert not [name for name, content in sent.items() if name.endswith(".gz") or b"Secret" in content]
    run(UPLOAD, input=tmp_path / "both/scores/results", path_in_repo="scores/results", repo=DATA, public=True)
    assert [name for name in hub.repos["dataset", "group/data"].files() if name.endswith(".gz")]


def test_checkpoints_get_a_branch_each_and_a_card_goes_to_all(hub, trained, tmp_path):
    folder = trained[0]
    before, repo = snapshot(folder / "checkpoints"), hub.add(MODEL, {"pytorch_model.bin": b"main's weights"})
    flags = {"input": folder / "checkpoints", "checkpoints": True, "repo": MODEL}
    assert "step-1: export" in run(UPLOAD, **flags, dry_run=True)
    assert not hub.writes()
    assert "no step 7. It has: 1, 2, 3" in refused(UPLOAD, **flags, step=7)
    run(UPLOAD, **flags)
    assert snapshot(folder / "checkpoints") == before
    weights = [repo.files(f"step-{step}")["model.safetensors"] for step in (1, 2, 3)]
    assert len(set(weights)) == 3
    assert weights[1:] == [trained[1].files(branch)["model.safetensors"] for branch in ("step-2", "main")]
    for step, branch in enumerate(("step-1", "step-2"), 1):
        last = json.loads(repo.files(branch)["metrics.jsonl"].splitlines()[-1])
        assert (last["step"], last["tokens"] > 0) == (step, True)
        assert {"config.json", "tokenizer.json"} <= repo.files(branch).keys()
        assert not [name for name in repo.files(branch) if name.startswith(("state", "trainer", "pytorch"))]
    assert repo.files("step-2")["metrics.jsonl"] == trained[1].files("step-2")["metrics.jsonl"]
    hub.requests.clear()
    run(UPLOAD, **flags, step=[1, 2])
    assert not hub.writes()
    run(UPLOAD, input=write(tmp_path / "LICENSE", b"terms"), repo=MODEL, all_branches=True)
    assert [repo.files(branch)["LICENSE"] for branch in repo.branches] == [b"terms"] * 4
    assert "optimizer state" in refused(UPLOAD, input=folder, repo=MODEL)


@pytest.mark.parametrize("squashed", [False, True])
def test_a_new_branch_never_serves_mains_weights(hub, tmp_path, squashed):
    repo = hub.add(MODEL, {"model.safetensors": b"main's"})
    del repo.branches["main"][:squashed]
    hub.fails = lambda method, path: "/lfs/objects/" in path
    assert call(UPLOAD, input=write(tmp_path / "model.safetensors", b"new"), repo=MODEL, branch="a/b")[0] == 1
    assert repo.files("a/b") == {}


@pytest.mark.full
def test_the_milestones_of_post_training_get_branches(hub, base_model, tmp_path):
    run(SFT, **flags_of(SFT, base_model, tmp_path, max_steps=2, milestone_steps=1))
    run(UPLOAD, input=tmp_path / "model", repo=MODEL)
    run(UPLOAD, input=tmp_path / "model", repo=MODEL, checkpoints=True)
    repo = hub.repos["model", MODEL]
    assert not [name for name in repo.files() if "/" in name]
    for step in ("step-1", "step-2"):
        assert repo.files(step) == snapshot(tmp_path / "model/milestones" / step)


def test_unfinished_stages_rejected_records_and_hidden_files_stay_here(hub, tmp_path):
    tree = folder_of(tmp_path / "tree", {".env": b"A=1", ".git/config": b"", "slurm-a-1.out": b"", "card.md": b""})
    source = write(tmp_path / "in/a.jsonl", jsonl(documents(30)) + b"not json\n")
    run(CONVERT, input=source, output=tree / "done")
    cut_short(write(tmp_path / "in/b.jsonl.gz", []))
    refused(CONVERT, input=tmp_path / "in", output=tree / "half")
    for path in (tree, tree / "half", tree / "half/data", tree / "half/data/00000.jsonl.gz"):
        assert "half is unfinished" in refused(UPLOAD, input=path, repo=DATA)
    assert "never uploaded" in refused(UPLOAD, input=tree / "done/.foundry", repo=DATA)
    assert not hub.requests
    run(UPLOAD, input=tree, repo=DATA, exclude="half")
    assert hub.repos["dataset", "group/data"].files().keys() == {"card.md", "done/data/00000.jsonl.gz"}
    write(tree / "done/data/00000.jsonl.gz", b"cut")
    for path in (tree / "done", tree / "done/data"):
        assert "has 3 bytes" in refused(UPLOAD, input=path, repo=DATA)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("job.sh", f"export HF_TOKEN={TOKEN}", "the value of HF_TOKEN"),
        ("notes/a.md", "hf_" + "x" * 34, "a token or a private key"),
        ("server.PEM", "", "by its name"),
    ],
)
def test_a_secret_stops_the_upload_and_is_not_shown(hub, tmp_path, name, content, message):
    web_text = jsonl([{"text": "hf_" + "y" * 34}])
    folder = folder_of(tmp_path / "in", {name: content.encode(), "web.jsonl": web_text})
    error = refused(UPLOAD, input=folder, repo=DATA)
    assert message in error
    assert TOKEN not in error
    assert not hub.requests
    run(UPLOAD, input=folder, repo=DATA, exclude=name)
    assert hub.repos["dataset", "group/data"].files() == {"web.jsonl": web_text}


def test_mistakes_get_one_message(hub, tmp_path, monkeypatch):
    card = write(tmp_path / "a.md", b"a")
    assert "is not OWNER/NAME" in refused(UPLOAD, input=card, repo="model")
    assert "No file is left" in refused(UPLOAD, input=card, repo=MODEL, include="*.json")
    assert "both become a.md" in refused(UPLOAD, input=[card, write(tmp_path / "b/a.md", b"")], repo=MODEL)
    assert "The Hub has no" in refused(UPLOAD, input=card, repo=MODEL, all_branches=True)
    assert "hf://datasets/OWNER/NAME" in refused(DOWNLOAD, repo=MODEL)
    hub.add(MODEL, {".gitignore": b"*.md"})
    assert ".gitignore" in refused(UPLOAD, input=card, repo=MODEL)
    assert "no such branch" in refused(DOWNLOAD, repo=MODEL, revision="step-9")
    assert "matches '*.bin'" in refused(DOWNLOAD, repo=MODEL, include="*.bin")
    monkeypatch.delenv("HF_TOKEN")
    assert "Check HF_TOKEN" in refused(UPLOAD, input=card, repo="group/other")


def test_packed_rows_travel_with_their_manifest_and_a_bare_index_is_refused(hub, prepared, tmp_path):
    assert "only an index" in refused(UPLOAD, input=prepared / "train", repo=DATA)
    run(PACK, input=prepared / "tokens", output=tmp_path / "rows", seq_len=32, materialize=True)
    run(UPLOAD, input=tmp_path / "rows", repo=DATA)
    assert str(tmp_path).encode() not in hub.repos["dataset", "group/data"].files()["manifest.json"]
    run(DOWNLOAD, repo=DATA, output=tmp_path / "back")
    sent, back = ([[*map(list, row)] for row in open_dataset(str(tmp_path / name)).rows()] for name in ("rows", "back"))
    assert sent == back


def test_a_broken_download_reads_as_unfinished_and_continues(hub, tmp_path):
    files = {f"pt/[{n}] ü.jsonl": jsonl(documents(2, str(n))) for n in range(6)}
    hub.add("group/data", files | {"en/0.jsonl": b"{}", "pt/big.csv": b""}, "dataset")
    flags = {"repo": DATA, "output": tmp_path / "out", "include": "pt/", "exclude": "*.csv", "workers": 1}
    assert f"6 of 6 file(s) to fetch, {sum(map(len, files.values())):,} bytes" in run(DOWNLOAD, **flags, dry_run=True)
    assert not (tmp_path / "out").exists()
    hub.fails = lambda method, path: method == "GET" and "[3]" in path
    assert call(DOWNLOAD, **flags)[0] == 1
    assert "unfinished" in refused(CONVERT, input=tmp_path / "out", output=tmp_path / "records")
    hub.fails = lambda method, path: False
    run(DOWNLOAD, **flags)
    assert hub.count("GET", "/resolve/") == len(files) + 1
    assert snapshot(tmp_path / "out").keys() - files.keys() == {".download.json"}
    assert files.items() <= snapshot(tmp_path / "out").items()
    run(CONVERT, input=tmp_path / "out", output=tmp_path / "records")
    assert len(records(tmp_path / "records")) == 12


def test_a_download_never_mixes_commits_nor_replaces_a_users_file(hub, tmp_path):
    repo, out = hub.add("group/demo", {"app.py": b"one", "old.py": b"old"}, "space"), tmp_path / "out"
    flags, first = {"repo": "hf://spaces/group/demo", "output": out}, repo.sha("main")
    mine = write(out / "app.py", b"mine")
    assert "in the way" in refused(DOWNLOAD, **flags, overwrite=True)
    mine.rename(out / "mine.py")
    run(DOWNLOAD, **flags, include="app.py")
    run(DOWNLOAD, **flags, include="old.py")
    write(out / "app.py", b"edited")
    assert "app.py has changed" in refused(DOWNLOAD, **flags)
    repo.commit("main", {"app.py": b"two"})
    assert f"--revision {first}" in refused(DOWNLOAD, **flags)
    run(DOWNLOAD, **flags, overwrite=True)
    assert json.loads((found := snapshot(out)).pop(".download.json"))["commit"] == repo.sha("main")
    assert found == {"app.py": b"two", "mine.py": b"mine"}


def test_the_generator_takes_a_revision_as_the_other_scripts_do(hub, trained, tmp_path):
    from llm_foundry.shared.models.files import resolve_model_folder

    hub.repos["model", MODEL], name = trained[1], f"{MODEL}@step-2"
    source = write(tmp_path / "a.jsonl", [{"text": "a"}])
    run("synthetic/generate", model=name, input=source, output=tmp_path / "out", download_only=True)
    with patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        assert (resolve_model_folder(name) / "model.safetensors").read_bytes() == trained[1].files("step-2")[
            "model.safetensors"
        ]


def test_without_an_output_the_cache_serves_offline_nodes(hub):
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    hub.add(MODEL, {"config.json": b"{}", "model.safetensors": b"weights"})
    run(DOWNLOAD, repo=MODEL, include="*.json")
    with open(hf_hub_download(MODEL, "config.json", local_files_only=True)) as file:
        assert file.read() == "{}"
    assert try_to_load_from_cache(MODEL, "model.safetensors") is None


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (COMBINE, {"models": [MODEL, f"{MODEL}@step-2"], "tokenizer_source": MODEL}),
        (TRANSPLANT, {"model": MODEL, "tokenizer": "group/tok"}),
        (TRANSPLANT, {"model": MODEL, "donor": f"{MODEL}@step-2"}),
        (RESIZE, {"model": MODEL, "tokenizer": "group/tok", "size": 448}),
        ("tools/try_model", {"model": f"{MODEL}@step-2", "prompt": "The", "max_new_tokens": 1}),
    ],
)
def test_download_only_fetches_all_that_an_offline_run_needs(hub, trained, prepared, tmp_path, script, flags):
    hub.repos["model", MODEL] = trained[1]
    hub.add("group/tok", {path.name: path.read_bytes() for path in (prepared / "tok").glob("tokenizer*")})
    run(script, **flags, output=tmp_path / "out", download_only=True)
    assert not (tmp_path / "out").exists()
    hub.requests.clear()
    with patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        assert "Finished" in run(script, **flags, output=tmp_path / "out")
    assert not hub.requests


@pytest.mark.parametrize("script", ["tools/inspect_model", "distributed/validate"])
def test_download_only_also_serves_the_scripts_that_only_print(hub, trained, prepared, script):
    from huggingface_hub import try_to_load_from_cache

    hub.repos["model", MODEL] = trained[1]
    inspects = script == "tools/inspect_model"
    flags = {"model": MODEL} | ({} if inspects else {"datasets": prepared / "validation"})
    run(script, **flags, download_only=True)
    assert (try_to_load_from_cache(MODEL, "model.safetensors") is None) == inspects
    hub.requests.clear()
    with patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        assert ("Parameters" if inspects else "perplexity") in run(script, **flags)
    assert not hub.requests


@pytest.mark.parametrize("model", [MODEL, f"{MODEL}@step-2"])
def test_post_training_runs_offline_after_download_only(hub, trained, tmp_path, model):
    hub.repos["model", MODEL] = trained[1]
    flags = flags_of(SFT, model, tmp_path, [{"input_ids": [5, 6, 7]}], max_steps=1, assistant_only_loss=False)
    run(SFT, **flags, download_only=True)
    hub.requests.clear()
    with patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        assert "Finished" in run(SFT, **flags)
    assert not hub.requests
    assert manifest(flags["output"])["base_models"] == [MODEL]


def test_a_revision_is_validated_and_serves_as_a_reward(hub, trained, prepared, tmp_path):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    hub.repos["model", MODEL], local = trained[1], trained[0] / "checkpoints/step-00000002"
    printed = (
        run("distributed/validate", model=model, datasets=prepared / "validation", max_rows=2)
        for model in (f"{MODEL}@step-2", local)
    )
    assert len({re.search(r'"loss": ([\d.]+)', each)[1] for each in printed}) == 1

    for kind, options in ((AutoModelForSequenceClassification, {"num_labels": 1}), (AutoTokenizer, {})):
        kind.from_pretrained(local, **options).save_pretrained(judge := tmp_path / "judge")
    hub.add("group/judge").commit("v1", {path.name: path.read_bytes() for path in judge.iterdir()})
    policy = BaseModel.open(str(local))
    reward = open_reward("group/judge@v1", policy)
    assert (reward.__name__, reward.identity(None)) == ("judge@v1", open_reward(str(judge), policy).identity(None))


def test_a_revision_is_pretrained_further_and_model_cards_name_their_base(hub, trained, prepared, tmp_path):
    hub.repos["model", MODEL], name = trained[1], f"{MODEL}@step-2"
    run(TRANSPLANT, model=name, tokenizer=name, output=tmp_path / "grafted")
    for folder, origin in (("from hub", name), ("local", trained[0] / "checkpoints/step-00000002")):
        flags = run_flags(prepared, tmp_path / folder, max_steps=1)
        run(TRAIN, **flags | {"tokenizer": None}, set=f"model.name_or_path={origin}")
    assert weight_bytes(tmp_path / "from hub") == weight_bytes(tmp_path / "local")
    assert manifest(tmp_path / "local/model")["base_models"] == []
    for model in ("grafted", "from hub/model"):
        run("tools/report", input=tmp_path, model=model, output=tmp_path / "report", overwrite=True)
        assert yaml.safe_load((tmp_path / "report/model-card.md").read_text().split("---")[1])["base_model"] == [MODEL]


if __name__ == "__main__":
    main(__file__)
