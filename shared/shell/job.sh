#!/usr/bin/env bash
# The body of every job: job.sh task|ranks SCRIPT [ARGUMENT...]
#
# `task` runs one process, and `ranks` one per GPU. It works under Slurm, under HTCondor and in a plain shell.
# SIGUSR1 reaches the script as the file $LLM_FOUNDRY_JOB_FOLDER/stop: a signal would kill torchrun, and any rank that
# has not started yet. A script that saved and stopped answers with the file `stopped`, and only then is the job
# requeued. So a failure never is.
# shellcheck disable=SC2329 # traps call these functions
set -uo pipefail

readonly UNFINISHED=75
# A recipe's step runs inside the recipe's job, whose folder, deadline and requeueing then serve both.
nested=${LLM_FOUNDRY_NESTED-}
unset LLM_FOUNDRY_NESTED
stop_requested='' cancelled='' job_folder='' child=''

request_stop() {
    stop_requested=yes
    [[ -z $job_folder ]] || : >"$job_folder/stop"
}

cancel() {
    cancelled=yes
    request_stop
    # Slurm signals a job's processes itself, and srun would answer a second signal by killing them.
    [[ -z $child || -n ${SLURM_JOB_ID-} ]] || kill -TERM "$child" 2>/dev/null
}

remove_job_folder() {
    [[ -z $job_folder || -n $nested ]] || rm -rf -- "$job_folder"
    job_folder=
}

# tools/status.py reads this line.
finish() {
    local status=$?
    remove_job_folder
    printf '\n== exit %s\n' "$status" >&2
}

trap request_stop USR1
trap cancel TERM INT
trap finish EXIT

# shellcheck source=shared/shell/stack.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/stack.sh"
# shellcheck source=shared/shell/ranks.sh
source "$FOUNDRY_ROOT/shared/shell/ranks.sh"

# Print the seconds in Slurm's [DAYS-][HOURS:]MINUTES:SECONDS, or fail.
seconds_in() {
    [[ $1 =~ ^(([0-9]+)-)?(([0-9]+):)?([0-9]+):([0-9]+)$ ]] || return
    local parts=("${BASH_REMATCH[@]}")
    echo $((((10#${parts[2]:-0} * 24 + 10#${parts[4]:-0}) * 60 + 10#${parts[5]}) * 60 + 10#${parts[6]}))
}

set_deadline() {
    local left=${LLM_FOUNDRY_JOB_SECONDS-} margin=$((FOUNDRY[save_minutes] * 60)) clock
    # A stage's thousand array tasks must not all ask Slurm. Those with GPUs are few, and may save and requeue.
    if [[ -n ${SLURM_JOB_ID-} && ($mode == ranks || -z ${SLURM_ARRAY_TASK_ID-} || -n ${SLURM_GPUS_ON_NODE-}) ]]; then
        clock=$(squeue --noheader --jobs "$own_job" --format '%L %l') && left=$(seconds_in "${clock% *}")
        # With these, tools/status.py can say how to submit the same job again.
        local again=(--partition "$SLURM_JOB_PARTITION" --nodes "$SLURM_JOB_NUM_NODES" --cpus "${SLURM_CPUS_ON_NODE-1}")
        again+=(--gpus "${SLURM_GPUS_ON_NODE:-0}" ${left:+--time "${clock#* }"})
        ((${SLURM_MEM_PER_NODE:-0} == 0)) || again+=(--memory "${SLURM_MEM_PER_NODE}M")
        export LLM_FOUNDRY_SUBMITTED_WITH=${again[*]}
    fi
    [[ -z $left ]] || export LLM_FOUNDRY_STOP_AT=$(($(date +%s) + left - (margin < left / 4 ? margin : left / 4)))
}

prepare_environment() {
    local jobs=${LLM_FOUNDRY_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/llm-foundry}/jobs
    if [[ -n $nested ]]; then
        job_folder=$LLM_FOUNDRY_JOB_FOLDER
        return
    fi
    if [[ ${FOUNDRY[workspace]} == /* && ! -d ${FOUNDRY[workspace]} ]]; then
        foundry_error "The workspace ${FOUNDRY[workspace]} is not there. Has it expired?" || return
    fi
    mkdir -p -- "$jobs" && job_folder=$(mktemp -d -- "$jobs/${SLURM_JOB_ID:-local}-XXXXXX") || return
    [[ -z $stop_requested ]] || request_stop
    export LLM_FOUNDRY_JOB_FOLDER=$job_folder PYTHONUNBUFFERED=1
    if [[ ${FOUNDRY[offline]} == yes ]]; then export HF_HUB_OFFLINE=1 WANDB_MODE=offline; fi
    ulimit -c 0
    set_deadline
}

requeue() {
    local done_before=${SLURM_RESTART_COUNT:-0}
    if [[ -z ${SLURM_JOB_ID-} ]]; then
        echo "The work is saved, and not finished. The same command continues it." >&2
    elif ((done_before >= FOUNDRY[max_requeues])); then
        foundry_warn "The job was requeued $done_before times (max_requeues). The same command continues the work."
    elif remove_job_folder && echo "Requeueing job $own_job." >&2 && scontrol requeue "$own_job"; then
        sleep 60 & # until Slurm ends this run
        wait
    else
        foundry_warn "Slurm refused to requeue the job. The work is saved, and the same command continues it."
    fi
    exit $UNFINISHED
}

if (($# < 2)) || [[ $1 != task && $1 != ranks ]]; then
    foundry_error "usage: foundry-job task|ranks SCRIPT [ARGUMENT...]" || exit
fi
mode=$1 script=$2
shift 2
# One task of an array has the whole array's id.
own_job=${SLURM_ARRAY_TASK_ID:+${SLURM_ARRAY_JOB_ID-}_$SLURM_ARRAY_TASK_ID} own_job=${own_job:-${SLURM_JOB_ID-}}
[[ $script == /* || ! -f $FOUNDRY_ROOT/$script ]] || script=$FOUNDRY_ROOT/$script

foundry_load >&2 || exit
if grep -qs '^PREFERS_VLLM = True' "$script"; then foundry_prefer_vllm >&2; fi
prepare_environment || exit
foundry_launcher "$mode" "$script" || exit
[[ -z $cancelled ]] || exit 143

# In the background, because a trap waits for a command in the foreground.
"${FOUNDRY_LAUNCHER[@]}" "$script" "$@" &
child=$!
while kill -0 "$child" 2>/dev/null; do wait "$child"; done # a trap also ends a wait
wait "$child"
status=$?

if [[ -n $cancelled ]]; then exit 143; fi
if [[ -z $nested && -e $job_folder/stopped ]] && ((status == 0 || status == UNFINISHED)); then requeue; fi
exit "$status"
