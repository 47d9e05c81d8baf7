"""Tiny models and records for post-training."""

import json
import os
import random
import signal
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from helpers import TRAIN, WORDS, read_jsonl, run, write
from training_helpers import LLAMA, run_flags, weights

SFT, DPO, REWARD, GRPO = TRAINERS = [f"alignment/{name}" for name in ("sft", "dpo", "reward", "grpo")]
DISTILL = "alignment/distill"
LETTERS = b"def reward(row, completion):\n    return sum(map(completion.count, 'aeiou')) / 10\n"


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]


def question(number):
    return " ".join(random.Random(number).choices(WORDS, k=1 + number % 4)) + "?"


def chats(count):
    return [{"id": f"c{n}", "messages": turns(question(n), "The end" + " of it" * (n % 3))} for n in range(count)]


def pairs(count):
    return [
        {"id": f"p{n}", "prompt": question(n), "chosen": f"The {WORDS[n]} with", "rejected": f"and {WORDS[-n]}"}
        for n in range(count)
    ]


def unseen(script, folder):
    """Five records for --validation. `flags_of` and `chats(19)` have none of their prompts."""
    rows = {DPO: pairs, REWARD: pairs}.get(script, chats)(26)[21:]
    return write(folder / "unseen.jsonl", rows)


def pretrained(prepared, folder):
    run(TRAIN, **run_flags(prepared, folder, LLAMA | {"max_position_embeddings": 256}, max_steps=4))
    return folder / "model"


def flags_of(script, model, folder, rows=None, sections=None, **training):
    """The flags of a run that keeps everything in `folder`."""
    usual = {"per_device_train_batch_size": 4, "max_steps": 6, "learning_rate": 1e-3, "logging_steps": 1}
    flags = {"model": model, "output": folder / "model"}
    if script == GRPO:
        usual |= {"num_generations": 2, "max_completion_length": 5}
        flags["reward"] = write(folder / "letters.py", LETTERS)
    rows = rows or {SFT: chats(16), GRPO: [{"prompt": question(n)} for n in range(8)]}.get(script) or pairs(16)
    config = {"training": {key: value for key, value in (usual | training).items() if value is not None}}
    config = write(folder / "config.json", json.dumps(config | (sections or {})).encode())
    return flags | {"config": config, "input": write(folder / "rows.jsonl", rows)}


def train(script, model, folder, rows=None, sections=None, flags=None, **training):
    return run(script, **flags_of(script, model, folder, rows, sections, **training) | (flags or {}))


def foreign_model(folder, kind="llama", **config):
    """A base model from elsewhere: its tokenizer adds a BOS, and has no template, markers or padding."""
    letters = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    sizes = {key: value for key, value in LLAMA.items() if key != "model_type"} if kind != "gpt2" else {}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **sizes | config, vocab_size=258, bos_token_id=0, eos_token_id=1)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def lines(folder):
    """The metrics without timings."""
    timings = ("tokens_per_second", "step_time")
    found = read_jsonl(folder / "model/metrics.jsonl")
    return [{key: value for key, value in line.items() if key not in timings} for line in found]


def assert_same_run(one, other, tolerance=0.0, keys=None):
    for line, expected in zip(lines(one), lines(other), strict=True):
        shown = [key for key in keys or expected if key in expected]
        found, wanted = ({key: each[key] for key in shown} for each in (line, expected))
        assert found == pytest.approx(wanted, abs=tolerance), (found, wanted)
    torch.testing.assert_close(weights(one), weights(other), atol=tolerance, rtol=0)


@contextmanager
def signalled(at):
    """Send this process SIGUSR1 during the given steps."""
    from llm_foundry.alignment.training.trainer_mixin import CheckpointingMixin

    clip = CheckpointingMixin._clip_grad_norm

    def send(trainer, *arguments):
        if trainer.state.global_step + 1 in at:
            os.kill(os.getpid(), signal.SIGUSR1)
        return clip(trainer, *arguments)

    with patch.object(CheckpointingMixin, "_clip_grad_norm", send):
        yield
