"""One model on one benchmark: a call of the harness, and its answer as a result with items."""

import io
import logging
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from typing import Any, TextIO

import numpy as np
import torch
from lm_eval.evaluator import evaluate
from transformers.utils import logging as transformers_logging

from llm_foundry.evals.benchmarks.catalogue import Benchmark
from llm_foundry.evals.benchmarks.kinds import INSTRUCTIONS, PAIRS, TEXTS
from llm_foundry.evals.benchmarks.loading import load_benchmark
from llm_foundry.evals.benchmarks.maths import judge_reply, score_reply
from llm_foundry.evals.benchmarks.windows import score_windows
from llm_foundry.evals.results.statistics import bootstrap_stderr, to_finite
from llm_foundry.evals.scoring.choices import (
    find_right_choices,
    has_right_choices,
    list_picks,
    score_right_choice,
    summarize_right_choices,
)
from llm_foundry.evals.scoring.masked import CANNOT_GENERATE, PseudoLikelihoodLM
from llm_foundry.evals.scoring.settings import EvalSettings
from llm_foundry.shared.utils import progress
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.requirements import library_versions

Item = dict[str, Any]
_BOOTSTRAP = 1000  # only for errors without a formula; the harness's 100,000 take longer than the model
_KEPT_CHARS = 400  # of an item's question and of each choice, for the report

transformers_logging.disable_progress_bar()
logging.getLogger("lm_eval.models").setLevel(logging.ERROR)  # a line for each cut prompt; they are counted instead
logging.getLogger("lm_eval.api.task").addFilter(lambda record: "Custom kwargs" not in record.getMessage())


class _HarnessOutput(io.TextIOBase):
    """Turns progress bars, of which the harness may draw one for each batch, into a plain line now and then."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._last, self._in_bar = stream, time.monotonic(), False

    def write(self, text: str) -> int:
        if self._stream.isatty() or not (text.startswith("\r") or (self._in_bar and not text.strip())):
            self._in_bar = False
            return self._stream.write(text)
        self._in_bar = True
        if text.strip() and time.monotonic() - self._last >= progress.SECONDS_BETWEEN_LINES:
            self._last = time.monotonic()
            print(text.strip(), file=self._stream, flush=True)
        return len(text)


def run_benchmark(
    model: Any, benchmark: Benchmark, settings: EvalSettings, encoding: str
) -> tuple[dict[str, Any], list[Item]]:
    """Do what the harness's simple_evaluate does, less its survey of the machine, which takes seconds each time."""
    started = time.monotonic()
    os.environ.setdefault("DISABLE_MULTIPROC", "1")  # or the harness forks a process for each of the node's cores
    random.seed(0)
    np.random.seed(settings.seed)
    torch.manual_seed(settings.seed)
    loaded = load_benchmark(benchmark, encoding, lid_model=settings.lid_model)
    for task in loaded["tasks"].values():
        _configure(task, settings)
    generative = {name: task for name, task in loaded["tasks"].items() if task.OUTPUT_TYPE == "generate_until"}
    if generative and isinstance(model, PseudoLikelihoodLM):  # before a group's other tasks take their time
        raise UserError(CANNOT_GENERATE)
    model.counts = Counter(dict.fromkeys(("truncated", "empty") if generative else (), 0))
    about = loaded["tasks"][benchmark.name].config.metadata if benchmark.data else {}
    has_prompts = about.get("kind") != PAIRS  # a sentence is no reply
    model.window_bytes = settings.window_bytes if about.get("kind") == TEXTS else None
    if model.window_bytes:
        if isinstance(model, PseudoLikelihoodLM):
            raise UserError("--window-bytes is for causal models. Score a masked one without it.")
        loaded["tasks"][benchmark.name].set_config("process_results", partial(score_windows, model.window_bytes))
    batch_size = model.reply_batch_size if about.get("kind") == INSTRUCTIONS else None
    with redirect_stderr(output := _HarnessOutput(sys.stderr)), redirect_stdout(output), _batched(model, batch_size):
        answer = evaluate(
            model,
            loaded,
            limit=settings.limit,
            bootstrap_iters=_BOOTSTRAP,
            system_instruction=settings.system_prompt if has_prompts else None,
            apply_chat_template=settings.apply_chat_template and has_prompts,
            fewshot_as_multiturn=True,
        )
    samples = answer["samples"]
    items = {name: _collect_items(name, task, samples[name], model.tokenizer) for name, task in loaded["tasks"].items()}
    if bad := sum(item.get("bad_label", 0) for own in items.values() for item in own):
        model.counts.update(bad_labels=bad)
    if verdicts := Counter(item["verdict"] for own in items.values() for item in own if "verdict" in item):
        model.counts.update(no_answer=verdicts["no_answer"], timeouts=verdicts["timeout"])
    tasks = {}
    for name, scores in answer["results"].items():
        group = loaded["groups"].get(name)
        members = [name] if group is None else sorted(task.task_name for task in group.get_all_tasks())
        summary = _summarize(scores, members, answer, [item for member in members for item in items[member]])
        if summary["metrics"]:
            tasks[name] = summary
    counts = dict(sorted(model.counts.items()))
    result: dict[str, Any] = {"tasks": tasks, "shown": _list_top_level(tasks), "counts": counts}
    result["language"] = about.get("language") or None
    result["used"] = {"batch_size": batch_size} if batch_size else {}
    result["generation"] = {name: task.config.generation_kwargs for name, task in generative.items()}
    result |= {"seconds": round(time.monotonic() - started, 2), "versions": library_versions()}
    return result, [item for name in sorted(items) for item in items[name]]


@contextmanager
def _batched(model: Any, batch_size: int | None) -> Iterator[None]:
    if batch_size is None:
        yield
        return
    usual, model.batch_size_per_gpu = model.batch_size_per_gpu, batch_size
    try:
        yield
    finally:
        model.batch_size_per_gpu = usual


def _configure(task: Any, settings: EvalSettings) -> None:
    if task.OUTPUT_TYPE == "generate_until":
        budget = {"max_gen_toks": settings.max_new_tokens} if settings.max_new_tokens else {}
        task.set_config("generation_kwargs", settings.gen_kwargs | budget, update=True)
    own = task.get_config("num_fewshot")
    shots = (own or 0) if own == 0 or settings.num_fewshot is None else settings.num_fewshot  # a task's 0 is final
    if shots and hasattr(task, "sampler"):
        is_shared = task.fewshot_cfg.split == task.config.test_split
        would_leak = not is_shared and _takes_examples_from_its_items(task)
        if shots > (available := len(task.sampler.df) - (is_shared or would_leak)):
            raise UserError(f"{task.task_name} has only {available} example(s) for {shots} shots. Lower --num-fewshot.")
        if would_leak:
            _hide_own_answers(task)
    task.set_config("num_fewshot", shots)
    task.set_fewshot_seed(seed=settings.seed)


def _takes_examples_from_its_items(task: Any) -> bool:
    config, examples = task.config, task.fewshot_cfg
    fallback = None if examples.samples else config.training_split or config.validation_split or config.test_split
    return bool((examples.split or fallback) == (config.test_split or config.validation_split))


def _hide_own_answers(task: Any) -> None:
    """Replace an item where the harness draws it as its own example. All other prompts stay the harness's."""
    draw, build = task.sampler.sample, task.fewshot_context

    def fewshot_context(doc: Any, *arguments: Any, **named: Any) -> Any:
        def sample(**wanted: Any) -> list[Any]:
            drawn = list(draw(**wanted))
            others = (each for each in task.sampler.df if each not in drawn)
            examples = (next(others, None) if each == doc else each for each in drawn)
            return [each for each in examples if each is not None]

        task.sampler.sample = sample
        return build(doc, *arguments, **named)

    task.fewshot_context = fewshot_context


def _name_metric(metric: str, filter_name: str) -> str:
    return metric if filter_name == "none" else f"{metric},{filter_name}"


def _collect_items(name: str, task: Any, samples: list[dict[str, Any]], tokenizer: Any) -> list[Item]:
    """Return a task's items. The harness has a sample for each item and each filter of the replies."""
    items: dict[int, Item] = {}
    is_labelled = task.OUTPUT_TYPE == "multiple_choice" and has_right_choices(task, samples)
    for sample in samples:
        own = {"task": name, "id": sample["doc_id"], "hash": digest([sample["doc_hash"], sample["target_hash"]])[:16]}
        own |= {"target": str(sample["target"])[:200], "replies": sample["resps"], "values": {}}
        own["question"] = _get_question(task, sample)
        if task.OUTPUT_TYPE == "multiple_choice":
            choices, gold = task.doc_to_choice(sample["doc"]), sample["target"]
            own["choices"] = len(choices)
            own["choice_texts"] = [str(choice)[-_KEPT_CHARS:] for choice in choices]
            own["picks"] = list_picks(task, sample)
            if is_labelled:
                own |= {"right": find_right_choices(task, sample), "values": score_right_choice(task, sample)}
            if not (task.multiple_input or task.config.process_results or isinstance(gold, list)):
                own["bad_label"] = gold not in (*choices, *range(len(choices)))  # the harness counts it as a miss
        if task.OUTPUT_TYPE == TEXTS:
            own |= _count_tokens(sample["arguments"][0][0], tokenizer)
        if task.config.process_results is score_reply:
            own["verdict"] = judge_reply(sample["doc"], sample["filtered_resps"][0])
        values = {_name_metric(metric, sample["filter"]): sample[metric] for metric in sample["metrics"]}
        items.setdefault(sample["doc_id"], own)["values"] |= values
    return [items[number] for number in sorted(items)]


def _count_tokens(text: str, tokenizer: Any) -> Item:
    """Also tell whether the tokenizer alters the text. What it drops costs a model no bits."""
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    decoded = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    return {"tokens": len(ids), "altered": decoded.strip() != text.strip()}


def _get_question(task: Any, sample: dict[str, Any]) -> str:
    """Return the end of an item's prompt. Where the choices are the prompts, as in Winograd's, what follows them."""
    return str(sample["target"] if task.multiple_input else task.doc_to_text(sample["doc"]))[-_KEPT_CHARS:]


def _summarize(scores: dict[str, Any], members: list[str], answer: dict[str, Any], items: list[Item]) -> dict[str, Any]:
    metrics = {}
    directions = {key: value for member in members for key, value in answer["higher_is_better"][member].items()}
    for key, given in scores.items():
        metric, comma, filter_name = key.partition(",")
        if comma and not metric.endswith("_stderr"):
            name, value = _name_metric(metric, filter_name), to_finite(given)
            error = to_finite(scores.get(f"{metric}_stderr,{filter_name}"))
            error = bootstrap_stderr(items, name, value) if error is None else error
            metrics[name] = {"value": value, "stderr": error, "higher_is_better": directions.get(metric) is not False}
    guesses = [1 / item["choices"] for item in items if "choices" in item]
    return {
        "metrics": metrics and metrics | summarize_right_choices(items),
        "members": members,
        "items": len(items),
        "data": digest([item["hash"] for item in items])[:8],
        "shots": max(answer["n-shot"][member] or 0 for member in members),
        "version": ", ".join(sorted({str(answer["versions"][member]) for member in members})),
        "guessing": sum(guesses) / len(items) if len(guesses) == len(items) else None,
    }


def _list_top_level(tasks: dict[str, Any]) -> list[str]:
    """Return the tasks and groups that no group with a score of its own contains."""
    shown: list[str] = []
    covered: set[str] = set()
    for name in sorted(tasks, key=lambda name: (-len(tasks[name]["members"]), tasks[name]["members"] == [name], name)):
        if not covered.issuperset(tasks[name]["members"]):
            shown.append(name)
            covered.update(tasks[name]["members"])
    return shown
