"""--executor ray: the cluster at RAY_ADDRESS, whose nodes must see the same files, or else a local Ray."""

import atexit
import functools
import os
import runpy
import secrets
import site
import tempfile
from pathlib import Path
from typing import Any

from datatrove.executor.ray import RayPipelineExecutor

from llm_foundry.shared.executors.batch import WorkBatch, quiet_datatrove
from llm_foundry.shared.executors.options import TaskOptions
from llm_foundry.shared.executors.serialization import BOOTSTRAP, store_batch
from llm_foundry.shared.scheduler.environment import set_environ
from llm_foundry.shared.stages.output_dir import WORK
from llm_foundry.shared.utils.errors import UserError, first_line
from llm_foundry.shared.utils.install import install_command


def run(batch: WorkBatch[Any], options: TaskOptions) -> None:
    nodes = [node["Resources"] for node in _connect(options).nodes() if node["Alive"]]
    cpus, gpus, memory = options.cpus or 1, options.gpus or 0, options.memory or 1024
    needs = {"CPU": cpus, "GPU": gpus, "memory": memory << 20}
    slots = sum(min(int(node.get(name, 0) // need) for name, need in needs.items() if need) for node in nodes)
    if not slots and not options.workers:  # Ray would wait for ever, unless its cluster can grow
        raise UserError("No node of this Ray cluster has what one task needs. If it scales up, give --workers.")
    workers = options.workers or slots
    tasks = min(options.tasks or workers, len(batch.items))  # each task is a new process, which loads its libraries
    # Loaded by path, it is pickled as code and not by a name that the worker would have to import.
    step = functools.partial(runpy.run_path(str(BOOTSTRAP))["run_remote_task"], *store_batch(batch, options))
    batch.assign_tasks(tasks)
    with quiet_datatrove():
        RayPipelineExecutor(
            [step],
            tasks,
            min(workers, tasks),
            skip_completed=False,
            logging_dir=str(batch.root.resolve() / WORK / "executor"),
            cpus_per_task=cpus,
            gpus_per_task=gpus,
            mem_per_cpu_gb=memory / 1024 / cpus,
            time=options.time,
        ).run()


def _connect(options: TaskOptions) -> Any:
    address = os.environ.get("RAY_ADDRESS")
    if not address:  # read on import; it keeps a local Ray on loopback
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    try:
        import ray
    except ModuleNotFoundError:
        raise UserError(f"--executor ray needs Ray. Install it with: {install_command('ray')}") from None
    if ray.is_initialized():
        return ray
    quiet = {"logging_level": "error", "log_to_driver": False}
    if address:
        try:
            ray.init(address, **quiet)
        except ConnectionError as error:
            raise UserError(f"No Ray cluster answers at RAY_ADDRESS ({address}): {first_line(error)}.") from None
        return ray
    # Even with its statistics off, Ray asks the cloud providers' metadata addresses where it is running, unless
    # its home folder has this file.
    home, real_home = tempfile.TemporaryDirectory(), str(Path.home())
    atexit.register(home.cleanup)
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())  # or Ray would keep one in that home
    with set_environ(HOME=home.name, PYTHONUSERBASE=site.getuserbase(), RAY_USAGE_STATS_ENABLED="0"):
        ray.init(
            "local",
            num_cpus=options.count_workers() * (options.cpus or 1),
            include_dashboard=False,
            object_store_memory=128 << 20,  # records go through files
            runtime_env={"env_vars": {"HOME": real_home}},
            **quiet,
        )
    return ray
