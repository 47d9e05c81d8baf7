"""A tiny run, and what it leaves behind."""

import json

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
