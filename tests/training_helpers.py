"""A tiny run, and what it leaves behind."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from safetensors.torch import load_file

from helpers import read_jsonl, write

LLAMA = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
TRAINING = {
    "per_device_train_batch_size": 4,
    "max_steps": 20,
    "learning_rate": 3e-3,
    "warmup_steps": 4,
    "logging_steps": 1,
    "use_cpu": True,
}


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


def meeting_place():
    """The environment with which ranks meet on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}


def torchrun(ranks, *words):
    place = meeting_place()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks]
    launcher += ["--master-addr", place["MASTER_ADDR"], "--master-port", place["MASTER_PORT"]]
    words = [str(word) for word in (*launcher, *words)]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=os.environ | place)


def on_ranks(ranks, folder, jobs):
    """Run jobs in order on real ranks. Returns for each job every rank's exit code, output and notes."""
    plan = write(folder / f"jobs-on-{ranks}.json", json.dumps(jobs, default=str).encode())
    process = torchrun(ranks, Path(__file__).with_name("ranks.py"), plan)
    try:
        printed = process.communicate(timeout=700)[0]
    finally:
        process.terminate()
    assert process.returncode == 0, printed[-6000:]
    by_rank = [json.loads(plan.with_suffix(f".{rank}").read_text()) for rank in range(ranks)]
    return {name: [outcomes[name] for outcomes in by_rank] for name in jobs}


def tiny_backbone(kind, prepared, folder):
    """Save an untrained model without a head, with the prepared tokenizer."""
    import torch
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
