"""Tiny saved models, and the same as transformers loads them."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer, PreTrainedTokenizerFast

from helpers import ROOT
from training_helpers import KNOWN, LLAMA

COMBINE, TRANSPLANT = "merge/combine", "merge/transplant"
RESIZE, RESET, INSPECT = "tools/resize_embeddings", "tools/reset_weights", "tools/inspect_model"
_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
KINDS = KNOWN | {
    "untied": LLAMA,
    "biased": LLAMA | {"mlp_bias": True, "attention_bias": True},
    "phi": _SMALL | {"model_type": "phi", "intermediate_size": 48},  # its head has a bias
    "gpt2": _SMALL | {"model_type": "gpt2", "max_position_embeddings": 64},
    "bert": _SMALL | {"model_type": "bert", "intermediate_size": 48, "max_position_embeddings": 64},
    "roberta": _SMALL | {"model_type": "roberta", "intermediate_size": 48, "max_position_embeddings": 64},
}
IDS = torch.tensor([[7, 60, 99, 120, 33, 250, 8]])


def saved_model(folder, tokenizer, kind="llama", seed=0, dtype=torch.float32, **changes):
    """A model in which no tensor, not even a norm or a bias, has its initial values."""
    if not hasattr(tokenizer, "get_vocab"):
        tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    config = AutoConfig.for_model(**(KINDS[kind] | ids | {"vocab_size": len(tokenizer)} | changes))
    torch.manual_seed(seed)
    model = _auto(config).from_config(config)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    for part in (model.to(dtype), tokenizer):
        part.save_pretrained(folder)
    return folder


def find_llama_cpp():
    """The folder of its programs. Without them, the test is skipped."""
    if not (found := shutil.which("llama-results", path=f"{os.environ['PATH']}:{ROOT}/build/llama.cpp/bin")):
        pytest.skip("llama.cpp is missing: run tests/install_schedulers.sh")
    return Path(found).parent


def _auto(config):
    return AutoModelForMaskedLM if config.model_type in ("bert", "roberta") else AutoModelForCausalLM


def loaded(folder):
    model, report = _auto(AutoConfig.from_pretrained(folder)).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@torch.no_grad()
def logits(folder, ids=IDS):
    return loaded(folder)(ids, use_cache=False).logits


def tensors(folder):
    return {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}


def settings(folder, name="config"):
    return json.loads((folder / f"{name}.json").read_text())


def change(folder, name="config", **values):
    (folder / f"{name}.json").write_text(json.dumps(settings(folder, name) | values))


def permuted(tokenizer, seed=0):
    """The same tokens under other ids, and each old id's new one."""
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    order = random.Random(seed).sample(range(len(tokenizer)), len(tokenizer))
    described["model"]["vocab"] = {token: order[number] for token, number in described["model"]["vocab"].items()}
    for token in described["added_tokens"]:
        token["id"] = order[token["id"]]
    backend = Tokenizer.from_str(json.dumps(described))
    roles = tokenizer.special_tokens_map
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=tokenizer.chat_template, **roles), order
