"""Check that vLLM's rollouts come from the policy that is trained.

grpo.py trains a small random model, a dense one and then one with experts, at temperature 0.6 and with vLLM asleep
between steps. At each step TRL scores vLLM's tokens with the trainer's weights, and logs the largest gap to vLLM's own
log-probabilities. The model's outputs are peaked and its updates large, so old weights or another temperature give a
gap far above bfloat16's rounding.
"""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from llm_foundry.shared.stages.metrics import METRICS, read_metrics
from llm_foundry.shared.utils.errors import FoundryError
from llm_foundry.shared.utils.install import ROOT

TOLERANCE = 0.3
"""In nats, for the result of `check_rollouts`."""

# Each token takes every expert, or rounding alone could send it to another one and open a gap.
_MODELS = {"llama": {}, "mixtral": {"num_local_experts": 2, "num_experts_per_tok": 2}}
_GAP = "sampling/sampling_logp_difference/max"
_LAUNCHER_VARIABLES = re.compile(r"RANK|LOCAL_RANK|WORLD_SIZE|MASTER_.*|SLURM_STEP_NUM_TASKS|LLM_FOUNDRY_JOB_FOLDER")
_TRAINING = {
    "temperature": 0.6,
    "max_steps": 3,
    "learning_rate": 5e-3,
    "lr_scheduler_type": "constant",
    "per_device_train_batch_size": 16,
    "max_completion_length": 16,
    "logging_steps": 1,
    "vllm_importance_sampling_mode": "token_truncate",  # the usual one drops wrong rollouts, and with them the update
    "vllm_enable_sleep_mode": True,
    "vllm_gpu_memory_utilization": 0.2,
}


def get_skip_reason() -> str | None:
    import torch

    if missing := [name for name in ("trl", "peft", "vllm") if find_spec(name) is None]:
        return f"{missing[0]} is not installed; alignment/slurm/create_venv.sh builds its environment"
    return None if torch.cuda.is_available() else "there is no GPU"


def check_rollouts(folder: Path) -> float:
    """Return the largest gap between vLLM's and the trainer's log-probability of a token, after an update."""
    return max(measure_gap(folder / model_type, model_type) for model_type in _MODELS)


def measure_gap(folder: Path, model_type: str) -> float:
    save_random_model(folder / "model", model_type)
    prompts, reward, output = folder / "prompts.jsonl", folder / "vowels.py", folder / "trained"
    prompts.write_text("".join(json.dumps({"prompt": f"Say {number}."}) + "\n" for number in range(16)))
    reward.write_text("def reward(row, completion): return sum(map(completion.count, 'aeiou')) + len(completion)\n")
    words = [sys.executable, ROOT / "alignment/grpo.py", "--model", folder / "model", "--input", prompts]
    words += ["--output", output, "--overwrite", "--reward", reward, "--rollouts", "colocate"]
    words += ["--set", *(f"training.{key}={value}" for key, value in _TRAINING.items())]
    # A process of its own, since vLLM keeps its memory and its process group until that ends.
    variables = {name: value for name, value in os.environ.items() if not _LAUNCHER_VARIABLES.fullmatch(name)}
    result = subprocess.run(list(map(str, words)), env=variables, capture_output=True, text=True)
    if result.returncode:
        raise FoundryError(f"grpo.py failed:\n{result.stderr[-3000:]}")
    first, *later = read_metrics(output / METRICS)
    if not first["grad_norm"] or any(line.get(_GAP) is None for line in later):
        raise FoundryError(f"The run in {output} made no update, or vLLM gave no log-probabilities.")
    return float(max(line[_GAP] for line in later))


def save_random_model(folder: Path, model_type: str = "llama") -> None:
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    from llm_foundry.shared.chats.templates import builtin_template

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", bos_token="<|im_start|>")
    tokenizer.chat_template = builtin_template("chatml")
    config = AutoConfig.for_model(
        model_type,
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,  # heads of 64, which all of vLLM's attention kernels take
        num_key_value_heads=2,
        max_position_embeddings=128,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        **_MODELS[model_type],
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
    model.lm_head.weight.data *= 6
    for part in (model.to(torch.bfloat16), tokenizer):
        part.save_pretrained(folder)
