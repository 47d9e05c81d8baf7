"""Scoring one model in this process."""

import os
import signal
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from llm_foundry.evals.benchmarks.catalogue import Benchmark
from llm_foundry.evals.scoring.models import EvalModel, is_from_our_trainers, open_as_folder
from llm_foundry.evals.scoring.plan import EvalPlan
from llm_foundry.shared.scheduler.preemption import StopRequest
from llm_foundry.shared.utils.errors import FoundryError, StoppedEarly, find_disk_full, first_line
from llm_foundry.shared.utils.logs import log, redact

IN_PROGRESS = "It did not end: its job is still at work, or was killed."


def score_model(plan: EvalPlan, model: EvalModel, stop: StopRequest) -> None:
    """Score what is untried, and record each failure. Raises `StoppedEarly` near a job's time limit."""
    from llm_foundry.evals.scoring.backends import open_model
    from llm_foundry.evals.scoring.harness import run_benchmark
    from llm_foundry.evals.scoring.probe import run_probe
    from llm_foundry.shared.training.openmp import spin_only_when_idle

    store, encoding, longest, loaded = plan.store, plan.options.encoding, 0.0, None
    with spin_only_when_idle(), ExitStack() as stack:
        # Dying at once would leave a checkpoint's export behind, which is as large as the model.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: sys.exit(143)))
        try:
            folder = stack.enter_context(open_as_folder(model, store.root))
        except Exception as error:  # one model must not cost the others
            _record_failure(plan, model, plan.list_untried(model), error)
            return
        for benchmark in plan.list_untried(model):
            if longest and stop.reason(longest):
                raise StoppedEarly
            if loaded is None and not benchmark.is_probe:  # probes come first, and load their own
                try:
                    loaded, used = open_model(folder, plan.settings, plan.options, is_from_our_trainers(model, folder))
                except Exception as error:
                    _record_failure(plan, model, plan.list_untried(model), error)
                    return
            entry, started = plan.make_entry(model, benchmark), time.monotonic()
            store.record(replace(entry, error=IN_PROGRESS))
            log.info(f"Scoring {model} on {benchmark.name}")
            try:
                if benchmark.is_probe:
                    result, items = run_probe(folder, benchmark, plan.get_settings(benchmark), encoding)
                else:
                    result, items = run_benchmark(loaded, benchmark, plan.get_settings(benchmark), encoding)
                    result["used"] = used | result["used"]
            except Exception as error:  # a task is a program, and may raise anything
                _record_failure(plan, model, [benchmark], error)
                if plan.options.worker and not isinstance(error, FoundryError):
                    return  # after an error on a GPU, only a new process can be trusted
                continue
            about = plan.describe(benchmark) | {"weights": model.weights}
            about["file"] = (file := benchmark.users_file) and os.path.relpath(file.resolve(), store.root.resolve())
            store.save(entry.key, about | result, items)
            store.record(entry)
            store.publish()
            _log_result(model, benchmark, result)
            longest = max(longest, time.monotonic() - started)


def _log_result(model: EvalModel, benchmark: Benchmark, result: dict[str, Any]) -> None:
    for name in result["shown"]:
        values = {key: each["value"] for key, each in result["tasks"][name]["metrics"].items()}
        scores = (f"{key} {value:.4g}" for key, value in values.items() if value is not None)
        log.info(f"{model}, {name}: {', '.join(scores)}")
    counts = result["counts"]
    if lost := [f"{key} {count:,}" for key, count in counts.items() if count and key != "requests"]:
        log.warning(f"{model}, {benchmark.name}: of {counts['requests']:,} requests, {', '.join(lost)}")


def _record_failure(plan: EvalPlan, model: EvalModel, benchmarks: list[Benchmark], error: Exception) -> None:
    if find_disk_full(error):  # no fault of this model's
        raise error
    message = str(error) if isinstance(error, FoundryError) else f"{type(error).__name__}: {first_line(error)}."
    log.warning(f"{model} failed on {', '.join(benchmark.name for benchmark in benchmarks)}: {message}")
    log.debug("Its traceback:", exc_info=error)
    for benchmark in benchmarks:
        plan.store.record(replace(plan.make_entry(model, benchmark), error=redact(message)))
