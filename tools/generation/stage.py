"""The stage that tries a model on a few prompts, and writes one JSON file.

The file (version 1) has `settings`, `summary`, `speed` and `replies`. `cut_off` marks replies that reached
--max-new-tokens, and `empty` those without text. `script_share` is the share of a reply's letters that are in the
language's script, and `drifted` says whether that is below 0.85.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import torch

from llm_foundry.shared.flags import InputOptions, OutputOptions
from llm_foundry.shared.models.files import hash_model_files, resolve_model_folder
from llm_foundry.shared.models.tokenizer import adds_bos
from llm_foundry.shared.serving.sampler import Sampler, SamplerOptions
from llm_foundry.shared.stages.fingerprint import StageJob, settings_of
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.stages.single_file import run_file_stage
from llm_foundry.shared.stages.versions import read_versioned
from llm_foundry.shared.utils.errors import BadChat, UserError
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.formatting import format_table, strip_controls
from llm_foundry.shared.utils.languages import parse_language, script_share
from llm_foundry.shared.utils.logs import log
from llm_foundry.tools.generation.prompts import Prompt, load_sample_prompts, read_prompts
from llm_foundry.tools.generation.timing import time_batch

FORMAT_VERSION = 1
MIN_SCRIPT_SHARE = 0.85
_SHOWN_REPLIES, _SHOWN_CHARS = 8, 500
_SPEED = ("batch_size", "first_token_seconds", "later_token_seconds", "tokens_per_second")


@dataclass(frozen=True)
class TryModelOptions:
    """The flags of try_model.py that choose the prompts and the timings."""

    prompt: list[str] | None = None
    mode: str | None = None
    system_prompt: str | None = None
    language: str | None = None
    limit: int = 64
    time_batches: list[int] | None = None


def try_model(reading: InputOptions, out: OutputOptions, sampling: SamplerOptions, options: TryModelOptions) -> None:
    language = options.language and parse_language(options.language)
    folder = resolve_model_folder(sampling.model)
    sampler = Sampler(replace(sampling, model=str(folder)), chat=options.mode == "chat")
    prompts: list[Prompt] = [*(options.prompt or ())]
    prompts += read_prompts(reading, options.limit) if reading.input else []
    has_turns = bool(options.system_prompt) or not all(isinstance(prompt, str) for prompt in prompts)
    mode = options.mode or _choose_mode(folder, sampler, has_turns)
    prompts = prompts or load_sample_prompts(language or "eng_Latn", mode)
    encoded = [_encode(sampler, prompt, mode, options.system_prompt) for prompt in prompts]
    if not sampler.fits(longest := max(encoded, key=len)):
        raise UserError(
            f"Prompt {encoded.index(longest) + 1} has {len(longest):,} tokens. With --max-new-tokens "
            f"{sampling.max_new_tokens:,} that exceeds the model's context of {sampler.context:,}."
        )
    settings = settings_of(sampling, without=("model", "samples", "backend"))
    settings |= {"mode": mode, "system": options.system_prompt, "language": language}
    settings["time_batches"] = options.time_batches
    settings["device"] = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    used = {"the model": hash_model_files(folder), "the prompts": prompts}
    inputs = [{"name": name, "hash": digest(identity)} for name, identity in used.items()]

    def work(file: BinaryIO) -> dict[str, Any]:
        replies: list[dict[str, Any]] = []
        for prompt, (text, finished) in zip(prompts, sampler.complete(encoded, sampling.seed), strict=True):
            replies.append({"prompt": prompt, "reply": text, "finished": finished})
        summary = {"replies": len(replies), "cut_off": sum(not each["finished"] for each in replies)}
        summary["empty"] = sum(not each["reply"].strip() for each in replies)
        if language:
            added = sorted(sampler.tokenizer.get_added_vocab(), key=len, reverse=True)
            for each in replies:
                each |= measure_drift(each["reply"], language.split("_")[1], added)
            summary["drifted"] = sum(each["drifted"] for each in replies)
        pad = sampler.stops[0] if sampler.stops else 0
        sizes = options.time_batches or ()
        speed = [time_batch(sampler.model, encoded, size, sampling.max_new_tokens, pad) for size in sizes]
        report = {"format_version": FORMAT_VERSION, "settings": settings, "summary": summary}
        file.write(json.dumps(report | {"speed": speed, "replies": replies}, indent=2, ensure_ascii=False).encode())
        return {"kind": "replies", "counts": summary}

    run_file_stage(StageJob(out.script, settings, inputs), out, work)
    _print_report(out.output)


def _choose_mode(folder: Path, sampler: Sampler, has_turns: bool) -> str:
    """All our tokenizers have a chat template, so that alone does not show that a model has learned to chat."""
    manifest = find_manifest(folder)
    is_base = manifest and manifest["script"] == "distributed/train.py" and not manifest["settings"]["initial_weights"]
    if not sampler.tokenizer.chat_template:
        mode, reason = "completion", "the tokenizer has no chat template"
    elif is_base and not has_turns:
        mode, reason = "completion", "the model is only pretrained"
    else:
        mode, reason = "chat", "the tokenizer has a chat template"
    log.info(f"Using --mode {mode}, since {reason}.")
    return mode


def _encode(sampler: Sampler, prompt: Prompt, mode: str, system: str | None) -> list[int]:
    tokenizer = sampler.tokenizer
    if mode == "completion":
        if system or not isinstance(prompt, str):
            raise UserError("--system-prompt and conversations need --mode chat.")
        # As encode.py does: BOS if the tokenizer adds one, and never its EOS, after which a new document would start.
        start = [tokenizer.bos_token_id] if adds_bos(tokenizer) else []
        if not (ids := start + list(tokenizer.encode(prompt, add_special_tokens=False))):
            raise UserError("A prompt is empty.")
        return ids
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if system and turns[0]["role"] != "system":
        turns = [{"role": "system", "content": system}, *turns]
    try:
        return sampler.encode(turns)
    except BadChat as problem:
        raise UserError(f"The model's chat template refuses a prompt: {problem.args[1]}.") from None


def measure_drift(reply: str, script: str, markers: list[str]) -> dict[str, Any]:
    """Judge a reply's letters. Those of markers such as <think> are no part of its language."""
    for marker in markers:
        if marker.startswith("<"):
            reply = reply.replace(marker, " ")
    share = script_share(reply, script) if any(map(str.isalpha, reply)) else None
    return {"script_share": share, "drifted": share is not None and share < MIN_SCRIPT_SHARE}


def _print_report(path: Path) -> None:
    report = read_versioned(path, FORMAT_VERSION)
    for each in report["replies"][:_SHOWN_REPLIES]:
        prompt = each["prompt"] if isinstance(each["prompt"], str) else each["prompt"][-1]["content"]
        print(f"> {_truncate(prompt)}\n{_truncate(each['reply'])}\n")
    print(", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in report["summary"].items()))
    if speed := report["speed"]:
        rows = [[*map(each.get, _SPEED), "out of memory" * ("out_of_memory" in each)] for each in speed]
        print("\n" + format_table([[*(name.replace("_", " ") for name in _SPEED), ""], *rows]))


def _truncate(text: str) -> str:
    return strip_controls(text[:_SHOWN_CHARS]) + "…" * (len(text) > _SHOWN_CHARS)
