"""Check that generate.py's own server does what it is asked. The model is random, so nothing is downloaded."""

import json
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from llm_foundry.shared.utils.files import read_json
from llm_foundry.tools.benchmarks.gpu.results import CheckResult
from llm_foundry.tools.benchmarks.gpu.rollouts import save_random_model
from llm_foundry.tools.benchmarks.measure import read_rows, run_script

PART, GREEDY = "generation", "greedy replies against transformers"
_GREEDY_PROMPTS, _GREEDY_TOKENS = 32, 4  # few, since after a near tie in bfloat16 all later tokens differ


def get_skip_reason() -> str | None:
    if missing := [name for name in ("datatrove", "aiohttp", "jsonschema") if find_spec(name) is None]:
        return f"{missing[0]} is not installed; it comes with the extra synth"
    from llm_foundry.shared.serving.commands import find_vllm_python

    no_vllm = torch.cuda.is_available() and not find_vllm_python()
    return "vLLM is not installed; alignment/slurm/create_venv.sh builds its environment" if no_vllm else None


def check_generation(folder: Path) -> Iterator[CheckResult]:
    on_gpu = torch.cuda.is_available()
    save_random_model(folder / "model")

    def generate(name: str, prompts: int, **flags: object) -> list[dict[str, Any]]:
        """Return the replies, also those that were cut off."""
        given, output = folder / f"{name}.jsonl", folder / name
        given.write_text("".join(json.dumps({"text": f"Say {number}."}) + "\n" for number in range(prompts)))
        server = {"model": folder / "model", "backend": "vllm" if on_gpu else "transformers", "data_parallel": 1}
        run_script("synthetic/generate", input=given, output=output, repetition_penalty=1, **server, **flags)
        return read_rows(*output.glob("*/*.jsonl.gz"))

    rows = generate("greedy", _GREEDY_PROMPTS, temperature=0, max_new_tokens=_GREEDY_TOKENS)
    expected = _generate_greedy(folder / "model", [row["metadata"]["input"] for row in rows])
    differing = sum(row["text"] != text for row, text in zip(rows, expected, strict=True)) / _GREEDY_PROMPTS
    yield CheckResult.from_limits(PART, GREEDY, differing=(differing, 0.25))

    rows = generate("sampled", 2048 if on_gpu else 2, samples=4, temperature=2, top_p=1, max_new_tokens=64)
    alike = 1 - len({row["text"] for row in rows}) / len(rows)
    at_limit = [row["metadata"] for row in rows if row["metadata"].get("completion_tokens") == 64]
    whole = sum(each["finish_reason"] != "length" for each in at_limit) / len(at_limit) if at_limit else 1
    limits = {"alike": (alike, 0.1), "unmarked": (whole, 0.1)}
    yield CheckResult.from_limits(PART, "samples differ, and cut replies are marked", "", **limits)
    rate = read_json(folder / "sampled/manifest.json")["tokens_per_second"]
    yield CheckResult(PART, "speed", "measured", {"tokens_per_second": rate}, "of a tiny model, so it shows overheads")

    if not on_gpu:
        yield CheckResult(PART, "a JSON schema is enforced", "skipped", note="needs vLLM")
        return
    rows = generate("schema", 32, schema=json.dumps({"enum": ["yes", "no"]}), max_new_tokens=16)
    rejected = sum("reason" in row["metadata"] for row in rows)
    yield CheckResult.from_limits(PART, "a JSON schema is enforced", rejected=(rejected, 0))


def _generate_greedy(folder: Path, prompts: list[str]) -> Iterator[str]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for prompt in prompts:
        turns = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        reply = model.generate(ids, max_new_tokens=_GREEDY_TOKENS, do_sample=False)[0, ids.shape[1] :]
        yield tokenizer.decode(reply, skip_special_tokens=True).strip()
