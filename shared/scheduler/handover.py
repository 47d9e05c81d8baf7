"""The handover of a job that Slurm does not requeue: it submits a successor, which takes its place in the queue.

shared/shell/job.sh runs this file as: handover.py PID RESTARTS. It needs nothing but the standard library.

The successor has the same file, name, arguments, environment and log, and the options in _FIELDS and _VARIABLES. Its
Slurm comment lists the jobs before it. A job file starts again from its top. If it ends in `exec`, as the templates do,
only that last command gets its arguments again, so the lines before it must not need "$@".

The job that hands over exits with 75. An array's task exits with 0, so that the array can still succeed, and its
successor keeps its index and the array's throttle. A cancelled job never has a successor, and a preempted one has one
if it saves within the grace period.
"""

import os
import re
import runpy
import signal
import sys
from contextlib import suppress
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "checkout.py"))

from llm_foundry.shared.scheduler import dependents, slurm
from llm_foundry.shared.utils.errors import FoundryError, UserError

# sbatch's options, by the field of `scontrol show job` that has their value. Options on sbatch's command line are not
# in the job's file, and Slurm keeps them nowhere else.
_FIELDS = {
    "Partition": "partition",
    "Account": "account",
    "QOS": "qos",
    "Reservation": "reservation",
    "TimeLimit": "time",
    "Nice": "nice",
    "Features": "constraint",
    "ReqNodeList": "nodelist",
    "ExcNodeList": "exclude",
    "Licenses": "licenses",
    "MinTmpDiskNode": "tmp",
    "MailUser": "mail-user",
    "MailType": "mail-type",
    "WorkDir": "chdir",
}
# And by their variable, which Slurm sets only if the option was given.
_VARIABLES = {
    "SLURM_JOB_NAME": "job-name",
    "SLURM_JOB_NUM_NODES": "nodes",
    "SLURM_NTASKS": "ntasks",
    "SLURM_NTASKS_PER_NODE": "ntasks-per-node",
    "SLURM_CPUS_PER_TASK": "cpus-per-task",
    "SLURM_THREADS_PER_CORE": "threads-per-core",
    "SLURM_DISTRIBUTION": "distribution",
    "SLURM_GPUS": "gpus",
    "SLURM_GPUS_PER_NODE": "gpus-per-node",
    "SLURM_GPUS_PER_TASK": "gpus-per-task",
    "SLURM_GPU_BIND": "gpu-bind",
    "SLURM_CPUS_PER_GPU": "cpus-per-gpu",
    "SLURM_MEM_PER_NODE": "mem",
    "SLURM_MEM_PER_CPU": "mem-per-cpu",
    "SLURM_MEM_PER_GPU": "mem-per-gpu",
}
# A site may give a job these, and refuse them from a user.
_MAY_BE_THE_SITES = ("--qos=", "--constraint=", "--licenses=", "--reservation=", "--nice=")
_EXCLUSIVE = {"NO": "--exclusive", "USER": "--exclusive=user", "MCS": "--exclusive=mcs"}


def hand_over(pid: int, restarts: int, command: str) -> str:
    """Submit this job again, and return the successor's id. `pid` is job.sh's, and `command` its quoted arguments."""
    own = os.environ["SLURM_JOB_ID"]
    name = slurm.get_own_job()
    job = slurm.describe_job(name)
    if job["BatchFlag"] == "0" or "SLURM_STEP_NUM_TASKS" in os.environ:
        raise FoundryError("only a job of sbatch has one, and not a command under salloc or srun.")
    # As job.sh found it, before it loaded modules and added this job's own variables.
    environment = {key: value for key, _, value in (pair.partition("=") for pair in _read_words(pid, "environ"))}
    shell = int(os.environ.get("SLURM_TASK_PID", pid))
    # A job file that ends in `exec` has lost its own arguments, so job.sh takes its command from the environment.
    arguments = [] if shell == pid else _find_script_arguments(shell)
    environment |= {"LLM_FOUNDRY_RESTARTS": str(restarts), "LLM_FOUNDRY_COMMAND": command if shell == pid else ""}
    script = slurm.read_batch_script(own)
    options = [*_list_resources(job, environment, script), *_list_logs(job, shell), "--export=ALL", "--hold"]
    if index := os.environ.get("SLURM_ARRAY_TASK_ID"):
        options.append(f"--array={index}")
        bounds = (os.environ[f"SLURM_ARRAY_TASK_{key}"] for key in ("MIN", "MAX", "COUNT"))
        environment["LLM_FOUNDRY_ARRAY"] = " ".join(bounds)
    options.append(f"--comment={slurm.add_predecessor(job.get('Comment', ''), name)}")

    with dependents.lock_dependents():
        after = dependents.list_blockers(name, int(job.get("ArrayTaskThrottle", 0)))
        options.append(f"--dependency=afterany:{':'.join(after)}")
        successor = _submit(name, script, environment, options, arguments)
        try:
            dependents.redirect_dependents(name, successor)
            slurm.release([successor])
        except BaseException:
            slurm.cancel([successor])
            raise
    with suppress(FoundryError):  # this job's exit status is no failure, so nobody needs a mail
        slurm.update_job(name, "MailType=NONE")
    return successor


def _submit(
    name: str, script: str, environment: dict[str, str], options: list[str], arguments: list[str], again: bool = True
) -> str:
    try:
        return slurm.submit(script, environment, *options, "/dev/stdin", *arguments)
    except UserError as refusal:
        if slurm.may_have_queued(refusal):
            if queued := slurm.find_successors(name):
                return queued[0].id.partition("_")[0]
            if not again:
                raise
            # If the first arrives after all, it stays held.
            return _submit(name, script, environment, options, arguments, again=False)
        if not (doubtful := [option for option in options if option.startswith(_MAY_BE_THE_SITES)]):
            raise
        print(f"warning: {refusal} Trying without {' '.join(doubtful)}.", file=sys.stderr)
        return _submit(name, script, environment, [each for each in options if each not in doubtful], arguments, again)


def _read_words(pid: int, file: str) -> list[str]:
    return os.fsdecode(Path(f"/proc/{pid}/{file}").read_bytes()).split("\0")[:-1]


def _find_script_arguments(shell: int) -> list[str]:
    """Return what follows the job's file in the command line of the shell that runs it."""
    words = _read_words(shell, "cmdline")[1:]
    while words and words.pop(0).startswith("-"):  # as from #!/bin/bash -l
        pass
    return words


def _list_resources(job: dict[str, str], environment: dict[str, str], script: str) -> list[str]:
    values = {option: job[field] for field, option in _FIELDS.items() if job.get(field, "0") not in ("0", "(null)")}
    values |= {option: environment[name] for name, option in _VARIABLES.items() if name in environment}
    # Written as gpu:4, gres:gpu:4 or gres/gpu:4, and later with =, by the version of Slurm.
    per_node = [re.sub(r"^gres[:/]", "", each).replace("=", ":") for each in job.get("TresPerNode", "").split(",")]
    if gres := [each for each in per_node if each and not ("gpus-per-node" in values and each.startswith("gpu"))]:
        values["gres"] = ",".join(gres)
    elif "gpus-per-node" not in values and re.search(r"^#SBATCH.* --gres\b", script, re.MULTILINE):
        values["gres"] = "none"  # as the command line must have said
    exclusive = _EXCLUSIVE.get(job.get("OverSubscribe", ""))
    return [f"--{option}={value}" for option, value in values.items()] + ([exclusive] if exclusive else [])


def _list_logs(job: dict[str, str], shell: int) -> list[str]:
    """Return the options that go on with this job's log. scontrol fills in only some of a name's placeholders."""
    options = ["--open-mode=append"]
    for number, option, field in ((1, "output", "StdOut"), (2, "error", "StdErr")):
        path = Path(f"/proc/{shell}/fd/{number}")
        if name := slurm.escape_log_path(path.resolve()) if path.is_file() else job.get(field):
            options.append(f"--{option}={name}")
    return options


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # half a handover would strand a held job; job.sh undoes a whole one
    try:
        print(hand_over(int(sys.argv[1]), int(sys.argv[2]), os.environ["LLM_FOUNDRY_COMMAND"]))
    except (FoundryError, OSError) as error:
        sys.exit(f"warning: This job can have no successor: {error}")
