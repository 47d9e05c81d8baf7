"""A tiny run, and what it leaves behind."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from llm_foundry.distributed.dataloader.batches import MicroBatch
from llm_foundry.distributed.modeling.architecture import build_model_config
from llm_foundry.distributed.training.build import build_objective
from llm_foundry.distributed.training.parallelize import ParallelLayout
from llm_foundry.distributed.training_config import ParallelConfig, TrainingConfig
from llm_foundry.shared.training.world import World

import forkserver
from helpers import read_jsonl, write

LLAMA = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.05}
WINDOW = {"sliding_window": 5}
TWO_WINDOWS = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
RECURRENT = {"layer_types": ["linear_attention", "full_attention"]}
DELTA = RECURRENT | {"head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 16}
MAMBA = RECURRENT | {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_n_groups": 2, "shared_intermediate_size": 48}
KNOWN = {
    name: LLAMA | {"model_type": name} | own
    for name, own in {
        "llama": {"tie_word_embeddings": True},
        "gemma3_text": TWO_WINDOWS | {"head_dim": 8},
        "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.5},
        "mistral": WINDOW,
        "olmo2": {},
        "olmo3": TWO_WINDOWS,
        "phi3": WINDOW | {"partial_rotary_factor": 0.5},
        "qwen2": TWO_WINDOWS | {"use_sliding_window": True},
        "qwen3": TWO_WINDOWS | {"use_sliding_window": True, "head_dim": 8},
        "smollm3": TWO_WINDOWS | {"use_sliding_window": True},
        "granitemoe": EXPERTS,
        "mixtral": EXPERTS | WINDOW,
        "olmoe": EXPERTS | {"num_experts": 8},
        "qwen3_moe": EXPERTS | {"num_experts": 8, "moe_intermediate_size": 24, "norm_topk_prob": True},
        "granitemoehybrid": MAMBA | EXPERTS,
        "qwen3_5_text": DELTA,
        "qwen3_5_moe_text": DELTA
        | EXPERTS
        | {"num_experts": 8, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 24},
    }.items()
}
del KNOWN["qwen3_5_moe_text"]["intermediate_size"]
WORLD = World(torch.device("cpu"))
TRAINING = {
    "per_device_train_batch_size": 4,
    "max_steps": 20,
    "learning_rate": 3e-3,
    "warmup_steps": 4,
    "logging_steps": 1,
    "use_cpu": True,
}


def build(section, seed=0, **training):
    """A model with 100 tokens, as the trainer builds it on one CPU."""
    config = build_model_config(section, 100, None)
    return build_objective(config, TrainingConfig(seed=seed, **training), ParallelLayout(ParallelConfig(), WORLD), None)


def random_documents(*lengths):
    return torch.randint(100, (sum(lengths),), generator=torch.Generator().manual_seed(1)).split(lengths)


def packed(*documents, rows=1):
    positions = torch.cat([torch.arange(len(document)) for document in documents])
    targets = torch.cat([torch.cat([document[1:], torch.tensor([-100])]) for document in documents])
    return MicroBatch.from_tensors(*(tensor.view(rows, -1) for tensor in (torch.cat(documents), positions, targets)))


def gradients(loss, model):
    return torch.autograd.grad(loss, list(model.parameters()))


def run_flags(prepared, folder, model=LLAMA, sections=None, **training):
    """The flags of a run that keeps its config, checkpoints and model in `folder`."""
    given = {key: value for key, value in (TRAINING | training).items() if value is not None}
    config = {"model": model, "training": given} | (sections or {})
    return {
        "config": write(folder / "config.json", json.dumps(config).encode()),
        "tokenizer": prepared / "tok",
        "datasets": prepared / "train",
        "validation": prepared / "validation",
        "checkpoint": folder / "checkpoints",
        "output": folder / "model",
    }


def metrics(folder, key="loss"):
    return [line[key] for line in read_jsonl(folder / "model/metrics.jsonl") if key in line]


def history(folder):
    """The metrics without timings."""
    timings = ("tokens_per_second", "step_seconds")
    return [
        {key: line[key] for key in line if key not in timings} for line in read_jsonl(folder / "model/metrics.jsonl")
    ]


def weights(folder):
    return load_file(folder / "model/model.safetensors")


def weight_bytes(folder):
    return (folder / "model/model.safetensors").read_bytes()


def saved(folder):
    return sorted(int(path.name[5:]) for path in (folder / "checkpoints").glob("step-*"))


def flip_bit(path):
    """Damage a file as a failing disk does, with its size and its time left as they were."""
    content, status = bytearray(path.read_bytes()), path.stat()
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def assert_same_run(folder, reference, tolerance=1e-4):
    print(f"{folder.name}: {max(abs(a - b) for a, b in zip(metrics(folder), metrics(reference), strict=True)):.1e}")
    for key in ("loss", "grad_norm", "eval_loss", "tokens", "learning_rate"):
        assert metrics(folder, key) == pytest.approx(metrics(reference, key), abs=tolerance, rel=0), key
    expected = weights(reference)
    assert weights(folder).keys() == expected.keys()
    for name, value in weights(folder).items():
        torch.testing.assert_close(value, expected[name], atol=10 * tolerance, rtol=0)


def meeting_place():
    """The environment with which ranks meet on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}


def torchrun(ranks, *words):
    """Start the real launcher, whose ranks are new interpreters. Most tests want `start_ranks`."""
    place = meeting_place()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks]
    launcher += ["--master-addr", place["MASTER_ADDR"], "--master-port", place["MASTER_PORT"]]
    words = [str(word) for word in (*launcher, *words)]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=os.environ | place)


def start_ranks(ranks, file, *words):
    """Fork ranks that meet on gloo, with the variables that torchrun sets."""
    shared = meeting_place() | dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    places = [shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(ranks)]
    return [forkserver.python(file, *words, env=place) for place in places]


def kill_ranks(processes):
    """Kill every rank, and return what each printed."""
    for process in processes:
        process.kill()
    return [process.communicate()[0] for process in processes]


def finish_ranks(processes):
    """Wait for every rank to succeed. One that fails ends the others, as under torchrun."""
    try:
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.05)
    finally:
        printed = kill_ranks(processes)
    assert not any(codes), "\n".join(text[-6000:] for text, code in zip(printed, codes, strict=True) if code)


def on_ranks(ranks, folder, jobs):
    """Run jobs in order on real ranks. Returns for each job every rank's exit code, output and notes."""
    plan = write(folder / f"jobs-on-{ranks}.json", json.dumps(jobs, default=str).encode())
    finish_ranks(start_ranks(ranks, Path(__file__).with_name("ranks.py"), plan))
    by_rank = [json.loads(plan.with_suffix(f".{rank}").read_text()) for rank in range(ranks)]
    return {name: [outcomes[name] for outcomes in by_rank] for name in jobs}


def tiny_backbone(kind, prepared, folder):
    """Save an untrained model without a head, with the prepared tokenizer."""
    from transformers import AutoConfig, AutoModel, AutoTokenizer

    torch.manual_seed(0)
    sizes = {key: value for key, value in LLAMA.items() if key != "model_type"}
    tokenizer = AutoTokenizer.from_pretrained(prepared / "tok")
    config = AutoConfig.for_model(
        kind, **sizes, vocab_size=400, pad_token_id=tokenizer.pad_token_id if kind == "bert" else None
    )
    for part in (AutoModel.from_config(config), tokenizer):
        part.save_pretrained(folder / "backbone")
    return folder / "backbone"
