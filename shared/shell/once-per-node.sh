#!/usr/bin/env bash
# Inside a container: run the prolog in the first task of each node, then the given command in all of them.
# srun's --task-prolog would take what the prolog prints for commands.
set -euo pipefail

done_file=$LLM_FOUNDRY_JOB_FOLDER/prolog-${SLURM_NODEID:-0}
if [[ ${SLURM_LOCALID:-0} == 0 ]]; then
    bash "$LLM_FOUNDRY_CONTAINER_PROLOG"
    : >"$done_file"
fi
until [[ -e $done_file ]]; do sleep 1; done # if the prolog fails, srun ends these tasks too
exec "$@"
