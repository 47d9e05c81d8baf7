"""One process for each model, and one at a time on each GPU. A crash then costs one score."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from queue import SimpleQueue

from llm_foundry.evals.results.store import SCRIPT
from llm_foundry.evals.scoring.models import EvalModel
from llm_foundry.evals.scoring.plan import EvalPlan
from llm_foundry.evals.scoring.worker import IN_PROGRESS
from llm_foundry.shared.scheduler.environment import count_cpus, count_gpus
from llm_foundry.shared.scheduler.job_logs import UNFINISHED
from llm_foundry.shared.scheduler.preemption import StopRequest
from llm_foundry.shared.utils.errors import StoppedEarly, UserError
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.shared.utils.logs import log


def assign_devices(workers: int | None, gpus_per_model: int) -> list[dict[str, str]]:
    """Return the environment variables of each process that may run at once."""
    count = count_gpus()
    if gpus_per_model > max(count, 1):
        raise UserError(f"--gpus-per-model is {gpus_per_model}, and there are {count} GPU(s).")
    # The job's own ids, whatever their form: other GPUs of the node may be someone else's.
    ids = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))).split(",")
    groups = [ids[start : start + gpus_per_model] for start in range(0, count - gpus_per_model + 1, gpus_per_model)]
    workers = workers or len(groups) or 1
    threads = max(1, min(count_cpus() // workers, int(os.environ.get("OMP_NUM_THREADS") or count_cpus())))
    gpus = [{"CUDA_VISIBLE_DEVICES": ",".join(group)} for group in groups] or [{}]
    return [{"OMP_NUM_THREADS": str(threads)} | gpus[number % len(gpus)] for number in range(workers)]


def score_in_processes(
    plan: EvalPlan, models: list[EvalModel], variables: list[dict[str, str]], stop: StopRequest
) -> None:
    free: SimpleQueue[dict[str, str]] = SimpleQueue()
    for place in variables:
        free.put(place)

    def work(model: EvalModel) -> None:
        place = free.get()
        try:
            if model not in models[: len(variables)] and stop.reason(0):
                raise StoppedEarly
            _score(plan, model, place)
        finally:
            free.put(place)

    pool = ThreadPoolExecutor(len(variables))
    try:
        list(pool.map(work, models))
    finally:
        pool.shutdown(cancel_futures=True)


def _score(plan: EvalPlan, model: EvalModel, variables: dict[str, str]) -> None:
    words = [sys.executable, str(ROOT / SCRIPT), *plan.options.argv, "--worker", json.dumps(asdict(model))]
    while untried := plan.list_untried(model):
        log.info(f"Starting {model}" + (f" on GPU {gpus}" if (gpus := variables.get("CUDA_VISIBLE_DEVICES")) else ""))
        status = subprocess.run(words, env=os.environ | variables, check=False).returncode
        if status == UNFINISHED:
            raise StoppedEarly
        if status in (130, -2):
            raise KeyboardInterrupt
        has_begun = plan.list_untried(model) != untried
        for entry in (plan.make_entry(model, benchmark) for benchmark in untried):
            if not has_begun or plan.store.get_failure(entry) == IN_PROGRESS:
                killed = f"was killed by signal {-status}, perhaps for lack of memory"
                how = killed if status < 0 else f"ended with {status}"
                plan.store.record(replace(entry, error=f"Its process {how}."))
