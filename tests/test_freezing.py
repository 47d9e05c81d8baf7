"""Training a part of a model: against plain PyTorch and peft, and real ranks against one process."""

from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from llm_foundry.distributed.training.loop import Pretrainer
from llm_foundry.shared.models.new_tokens import read_new_tokens, write_new_tokens

from helpers import TRAIN, run
from training_helpers import KNOWN, LLAMA, metrics, run_flags, weights

pytestmark = pytest.mark.xdist_group("freezing")  # one worker, so that the ranks start only once

NEW = [40, 41, 110, *range(260, 400, 2)]  # on every rank's shard, and an odd number
MATRICES = ("model.embed_tokens.weight", "lm_head.weight")
LORA = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "down_proj"]}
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
