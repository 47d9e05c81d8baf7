"""Training a part of a model: against plain PyTorch and peft, and real ranks against one process."""

import json
import shutil
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from llm_foundry.distributed.modeling import fused_loss
from llm_foundry.distributed.modeling.architecture import build_model_config
from llm_foundry.distributed.modeling.flops import count_flops_per_token
from llm_foundry.distributed.training.build import build_objective
from llm_foundry.distributed.training.loop import Pretrainer
from llm_foundry.distributed.training.parallelize import ParallelLayout
from llm_foundry.distributed.training_config import LoraSettings, ParallelConfig, TrainingConfig
from llm_foundry.shared.models.checkpoints import read_weights
from llm_foundry.shared.models.new_tokens import read_new_tokens, write_new_tokens

from helpers import TRAIN, manifest, refused, run
from training_helpers import (
    KNOWN,
    LLAMA,
    WORLD,
    assert_same_run,
    metrics,
    on_ranks,
    packed,
    random_documents,
    run_flags,
    saved,
    weight_bytes,
    weights,
)

pytestmark = pytest.mark.xdist_group("freezing")  # one worker, so that the ranks start only once

NEW = [40, 41, 110, *range(260, 400, 2)]  # on every rank's shard, and an odd number
MATRICES = ("model.embed_tokens.weight", "lm_head.weight")
LORA = {"r": 3, "lora_alpha": 12, "target_modules": ["q_proj", "down_proj"]}
SHORT = {"max_steps": 6, "warmup_steps": 0, "lr_scheduler_type": "constant", "weight_decay": 0.5, "save_steps": 3}
SHORT |= {"per_device_train_batch_size": 1, "global_batch_tokens": 128, "eval_max_rows": 4}
FSDP = {"strategy": "fsdp"}


@pytest.fixture(scope="module")
def bases(prepared, tmp_path_factory):
    """Models in bfloat16 with new tokens."""
    root, tokenizer = tmp_path_factory.mktemp("bases"), AutoTokenizer.from_pretrained(prepared / "tok")
    for name, section in {"tied": KNOWN["llama"], "untied": LLAMA, "experts": KNOWN["qwen3_moe"]}.items():
        torch.manual_seed(0)
        config = AutoConfig.for_model(**section | {"num_hidden_layers": 3, "vocab_size": 401, "initializer_range": 0.2})
        for part in (AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), tokenizer):
            part.save_pretrained(root / name)
        write_new_tokens(root / name, NEW)
    return root


def flags_for(prepared, folder, base, lora=None, parallel=None, **training):
    sections = {"parallel": parallel or {}} | ({} if lora is None else {"lora": lora})
    return run_flags(prepared, folder, {"name_or_path": str(base)}, sections, **SHORT | training)


def find_changes(folder, base):
    """The names of the weights of which any bit differs from the base's, with the rows that do."""
    before = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).state_dict()
    after = AutoModelForCausalLM.from_pretrained(folder / "model").named_parameters()
    rows = {name: (new.view(torch.int32) != before[name].view(torch.int32)).nonzero()[:, 0] for name, new in after}
    return {name: set(found.tolist()) for name, found in rows.items() if len(found)}


def train_plainly(base, batches, first_values, whole, lora, new_rows):
    """Stock transformers, peft and AdamW, a document at a time. Old rows are put back after each step."""
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).requires_grad_(False)
    stock = dict(model.named_parameters())
    if lora:
        wrapped = get_peft_model(model, LoraConfig(**lora, layers_to_transform=[0, 1] if whole else None))
        for name, weight in model.named_parameters():
            if "lora_A" in name:
                weight.data.copy_(first_values[name.removesuffix(".default.weight")])
    masked = {weight: weight.detach().clone() for name, weight in stock.items() if new_rows and name in MATRICES}
    for name, weight in stock.items():
        weight.requires_grad_(weight in masked or name.startswith(whole))
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    decays = {name: 0 if "norm" in name or "embed" in name else 0.5 for name in trained}
    groups = [{"params": [weight], "weight_decay": decays[name]} for name, weight in trained.items()]
    optimizer, losses = torch.optim.AdamW(groups, 3e-3, (0.9, 0.95)), []
    old = torch.tensor([row for row in range(401) if row not in NEW])
    for batch in batches:
        loss = 0
        for micro in batch.micro_batches:
            parts = (each.flatten().split(micro.documents.lengths) for each in (micro.input_ids, micro.targets))
            for ids, targets in zip(*parts, strict=True):
                logits = model(ids[None].long()).logits[0]
                loss += torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / batch.targets
        loss.backward()
        for weight in masked:
            weight.grad[old] = 0
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        for weight, values in masked.items():
            weight.data[old] = values[old]
        losses.append(loss.item())
    return losses, (wrapped.merge_and_unload() if lora else model).state_dict()


@pytest.mark.parametrize(
    ("base", "train_only", "whole", "lora"),
    [
        ("tied", ["new_tokens"], (), None),
        ("untied", ["new_tokens", "layers[-1:]"], ("model.layers.2.",), LORA),
        ("untied", ["embeddings", "layers[:1]", "norm"], (*MATRICES, "model.layers.0.", "model.norm."), None),
        ("tied", [], (), {"r": 2, "lora_alpha": 3, "use_rslora": True, "target_modules": "all-linear"}),
    ],
)
def test_a_run_is_that_of_plain_pytorch_and_peft(prepared, bases, tmp_path, base, train_only, whole, lora):
    batches, first_values, step = [], {}, Pretrainer.train_step

    def watched(trainer, number, batch, state):
        for name, weight in trainer.objective.model.named_parameters():
            first_values.setdefault(name, weight.detach().clone())
        batches.append(batch)
        return step(trainer, number, batch, state)

    with patch.object(Pretrainer, "train_step", watched):
        run(TRAIN, **flags_for(prepared, tmp_path, bases / base, lora, train_only=train_only))
    losses, expected = train_plainly(bases / base, batches, first_values, whole, lora, "new_tokens" in train_only)
    assert metrics(tmp_path) == pytest.approx(losses, abs=1e-4)
    stock = load_file(bases / base / "model.safetensors")
    assert weights(tmp_path).keys() == stock.keys()
    changes = find_changes(tmp_path, bases / base)
    assert changes.keys() == {name for name in stock if not torch.equal(expected[name], stock[name].float())}
    for name, value in weights(tmp_path).items():
        torch.testing.assert_close(value, expected[name], atol=2e-4, rtol=0)
        if "new_tokens" in train_only and name in MATRICES:
            assert set() < changes[name] <= set(NEW)
    assert read_new_tokens(tmp_path / "model") == NEW


def test_only_what_is_trained_has_optimizer_state(prepared, bases, tmp_path):
    flags = flags_for(prepared, tmp_path, bases / "untied", train_only=["new_tokens", "layers.1.mlp.up_proj"])
    run(TRAIN, **flags, set=["training.optim=muon", "training.max_steps=1"])
    stored = FileSystemReader(tmp_path / "checkpoints/step-00000001/state").read_metadata().state_dict_metadata
    sizes = [tuple(entry.size) for name, entry in stored.items() if name.startswith("optimizer.") and entry.size]
    assert sorted(sizes) == [(48, 32), *[(len(NEW), 32)] * 4]


def build_part(section, **training):
    layout, settings = ParallelLayout(ParallelConfig(), WORLD), TrainingConfig(**training)
    return build_objective(build_model_config(section, 100, None), settings, layout, None, range(90, 100))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("section", [KNOWN["gemma3_text"], KNOWN["granite"], LLAMA | {"model_type": "phi"}])
def test_new_rows_get_the_gradient_of_their_rows_in_the_whole_matrices(section, fused):
    """With scaled embeddings, scaled logits, and an output layer that has a bias."""
    batch = packed(*random_documents(40, 24))
    whole, part = (build_part(section, train_only=[each]) for each in ("embeddings", "new_tokens"))
    for objective in (whole, part):
        objective.fused = fused
        objective(batch).backward()
    expected = {name: each.grad[90:] for name, each in whole.named_parameters() if each.grad is not None}
    found = {name.removesuffix("_new_rows"): each.grad for name, each in part.named_parameters() if each.requires_grad}
    assert all(grad.any() for grad in expected.values())
    torch.testing.assert_close(found, expected)


def test_bfloat16_gives_the_gradients_of_float32_in_chunks_and_blocks(monkeypatch):
    monkeypatch.setitem(fused_loss.CHUNK_LOGITS, "cpu", 2500)
    monkeypatch.setattr(fused_loss, "CACHED_ROWS", 7)
    for kind in ("embeddings", "new_tokens"):
        grads = []
        for bf16 in (False, True):
            objective = build_part(KNOWN["llama"], train_only=[kind], bf16=bf16)
            objective(packed(*random_documents(40, 24))).backward()
            grads += [weight.grad for weight in objective.parameters() if weight.requires_grad]
        exact, rounded = grads
        assert 0 < (rounded - exact).norm() / exact.norm() < 0.02


def test_a_plan_counts_what_is_frozen(bases):
    def plan(*settings):
        given = [f"model.name_or_path={bases / 'untied'}", "model.hidden_size=4096", *settings]
        found = json.loads(run("distributed/plan", set=given, card="A100", tokens="9b", seq_len=64, json=True))
        return found, found["estimates"]["as_configured"]

    (whole, costly), (part, cheap) = plan(), plan("training.train_only=['new_tokens']")
    assert whole["trained_parameters"] == whole["parameters"] == part["parameters"]
    assert part["trained_parameters"] == 2 * len(NEW) * 4096
    assert cheap["gibibytes"]["optimizer"] == 0 < costly["gibibytes"]["optimizer"]
    assert cheap["gpu_hours"][0] < 0.75 * costly["gpu_hours"][0]


@pytest.mark.parametrize("family", ["granitemoehybrid", "qwen3_5_moe_text", "phi3"])
def test_the_fast_path_passes_over_no_lora(family):
    fp8 = {"fp8": "tensorwise", "fp8_emulate": True, "fp8_min_features": 16} if family == "phi3" else {}
    objective = build_part(KNOWN[family], lora=LoraSettings(r=2, lora_dropout=0.1), bf16=True, **fp8)
    objective(packed(*random_documents(9, 7))).backward()
    grads = [weight.grad for name, weight in objective.named_parameters() if name.endswith("lora_B")]
    assert len(grads) >= 8 and all(grad.any() for grad in grads)


def test_compiled_layers_share_their_code_and_each_keeps_its_own_lora():
    lora, grads = LoraSettings(r=2, target_modules=r".*layers\.[1235]\.mlp\.up_proj"), []
    for compiled in (False, True):
        torch.compiler.reset()
        settings = {"torch_compile": compiled, "torch_compile_backend": "eager"}
        objective = build_part(LLAMA | {"num_hidden_layers": 6}, lora=lora, **settings)
        # With and without LoRA, and with and without a gradient for the input.
        with torch._dynamo.config.patch(recompile_limit=4, fail_on_recompile_limit_hit=True):
            objective(packed(*random_documents(9, 7))).backward()
        grads.append([weight.grad for name, weight in objective.named_parameters() if name.endswith("lora_B")])
    assert len(grads[0]) == 4
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize(
    "training",
    [{}, {"train_only": ["new_tokens"]}, {"train_only": ["layers[-1]"]}, {"lora": LoraSettings(r=4)}],
)
def test_frozen_weights_save_the_flops_that_the_formula_says(training):
    objective = build_part(KNOWN["llama"] | {"num_hidden_layers": 4}, **training)
    products = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=products) as counter:
        objective(packed(*random_documents(64))).backward()
    without_attention = count_flops_per_token(objective.model, 0)  # torch does not count it on a CPU
    # Under LoRA, the first layer's input needs no gradient, which the formula leaves in.
    assert counter.get_total_flops() / 64 == pytest.approx(without_attention, rel=0.04 if "lora" in training else 0.02)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("training.train_only=['layers.1.mpl']", "'layers.1.mpl' matches no parameter"),
        ("training.train_only=['embeddings', 'layers[3]']", "some of the 3 layers"),
        ("lora.target_modules=['q_proj', 'lm_head']", "'lm_head' is no linear layer in the model's layers"),
        ("lora.target_modules=(", "neither a list nor a regular expression"),
        ("lora.rank=4", "unknown key 'rank'"),
    ],
)
def test_a_dry_run_refuses_what_names_nothing(prepared, bases, tmp_path, setting, message):
    assert message in refused(TRAIN, **flags_for(prepared, tmp_path, bases / "tied"), set=setting, dry_run=True)


def test_a_run_keeps_to_the_weights_that_it_began_with(prepared, bases, tmp_path):
    base = shutil.copytree(bases / "tied", tmp_path / "base")
    flags = flags_for(prepared, tmp_path, base, train_only=["new_tokens"], max_steps=1)
    run(TRAIN, **flags)
    assert "trains other weights (lora" in refused(TRAIN, **flags, set=["lora.r=2", "training.max_steps=2"])
    write_new_tokens(base, NEW[1:])
    assert "trains other weights (new_tokens" in refused(TRAIN, **flags, set="training.max_steps=2")
    (base / "new_tokens.json").unlink()
    assert "has no new_tokens.json" in refused(TRAIN, **flags)


def test_every_reader_of_a_checkpoint_merges_its_lora(prepared, bases, tmp_path):
    flags = flags_for(prepared, tmp_path, bases / "tied", LORA, train_only=["new_tokens"], eval_max_rows=None)
    run(TRAIN, **flags, set=["training.max_steps=2", "training.milestone_steps=2"])
    last = tmp_path / "checkpoints/step-00000002"
    assert json.loads((last / "trainer.json").read_text())["format_version"] == 2
    torch.testing.assert_close(read_weights(last), weights(tmp_path), atol=0, rtol=0)
    assert (last / "model.safetensors").read_bytes() == weight_bytes(tmp_path)
    run("distributed/export", checkpoint=last, output=tmp_path / "again/model")
    assert weight_bytes(tmp_path / "again") == weight_bytes(tmp_path)
    assert read_new_tokens(tmp_path / "again/model") == NEW
    # The first scores are the base's, and the last ones those of the merged model.
    (summary,) = manifest(tmp_path / "model")["validation"]
    for model, scores, step in ((bases / "tied", summary["first"], 0), (last, summary["last"], 2)):
        found = json.loads(run("distributed/validate", model=model, datasets=flags["validation"]).splitlines()[-1])
        assert scores == pytest.approx({"step": step} | {key: found[key] for key in ("loss", "bits_per_byte")})


CASES = {
    "new rows": ("tied", None, FSDP | {"cpu_offload": True}, {"train_only": ["new_tokens"]}),
    "all kinds": ("untied", LORA, FSDP, {"train_only": ["new_tokens", "layers[-1:]"], "optim": "muon"}),
    "ddp": ("tied", LORA, {}, {"train_only": ["new_tokens", "layers[1]"], "optim": "muon"}),
    "last layer": ("tied", None, FSDP, {"train_only": ["layers[-1:]"], "gradient_checkpointing": True}),
    "head": ("untied", None, FSDP | {"reshard_after_forward": False}, {"train_only": ["lm_head"]}),
    "experts": ("experts", {"r": 2}, FSDP | {"expert": 2}, {"train_only": ["layers.1.mlp"]}),
    "hsdp": ("untied", LORA, FSDP | {"replicate": 2}, {"train_only": ["new_tokens"]}),
    "compiled": ("tied", LORA, FSDP, {"torch_compile": True, "torch_compile_backend": "aot_eager"}),
}


@pytest.mark.parametrize(
    ("ranks", "names"),
    [
        (2, ["all kinds", "ddp"]),
        pytest.param(2, ["new rows", "last layer", "head"], marks=pytest.mark.full),
        pytest.param(2, ["experts", "compiled"], marks=pytest.mark.full),
        pytest.param(4, ["hsdp", "new rows"], marks=pytest.mark.full),
    ],
)
def test_ranks_train_what_one_process_does_and_resume_exactly(prepared, bases, tmp_path, ranks, names):
    def flags(name, kind):
        base, lora, parallel, training = CASES[name]
        return flags_for(prepared, tmp_path / name / kind, bases / base, lora, parallel, **training, adam_epsilon=1e-4)

    jobs = {}
    for name in names:
        jobs[f"{name}/whole"] = {"flags": flags(name, "whole")}
        jobs[f"{name}/stopped"] = {"flags": flags(name, "resumed"), "hooks": ["signal_one_rank"], "notes": {"at": 2}}
        jobs[f"{name}/resumed"] = {"flags": flags(name, "resumed")}
    for name, outcomes in on_ranks(ranks, tmp_path, jobs).items():
        assert not any(outcome["code"] for outcome in outcomes), (name, outcomes)
    for name in names:
        folder, base = tmp_path / name, bases / CASES[name][0]
        assert saved(folder / "resumed") == [2, 3, 6]
        assert weight_bytes(folder / "resumed") == weight_bytes(folder / "whole")
        summaries = [manifest(folder / kind / "model")["validation"] for kind in ("whole", "resumed")]
        assert summaries[0] == summaries[1] and summaries[0][0]["first"]["step"] == 0
        shutil.copytree(folder / "whole/checkpoints/step-00000003", folder / "moved/checkpoints/step-00000003")
        for kind in ("one", "moved"):
            run(TRAIN, **flags(name, kind))
            assert_same_run(folder / kind, folder / "whole")
        changes, expected = (find_changes(folder / kind, base) for kind in ("whole", "one"))
        assert changes.keys() == expected.keys()
        if "new_tokens" in CASES[name][3].get("train_only", ()):
            assert all(changes[matrix] <= set(NEW) for matrix in changes.keys() & MATRICES)
