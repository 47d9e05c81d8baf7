#!/usr/bin/env bash
# The body of every job: job.sh task|ranks SCRIPT [ARGUMENT...]
#
# `task` runs one process, and `ranks` one per GPU. It works under Slurm, under HTCondor and in a plain shell.
# SIGUSR1 reaches the script as the file $LLM_FOUNDRY_JOB_FOLDER/stop: a signal would kill torchrun, and any rank that
# has not started yet. A script that saved and stopped answers with the file `stopped`, and only then does the job
# start again, requeued or as a successor. So a failure never does.
# shellcheck disable=SC2329 # traps call these functions
set -uo pipefail

readonly UNFINISHED=75
# A recipe's step runs inside the recipe's job, whose folder, deadline and requeueing then serve both.
nested=${LLM_FOUNDRY_NESTED-}
# One task of an array has the whole array's id.
own_job=${SLURM_ARRAY_TASK_ID:+${SLURM_ARRAY_JOB_ID-}_$SLURM_ARRAY_TASK_ID} own_job=${own_job:-${SLURM_JOB_ID-}}
# What a job tells its successor: see shared/scheduler/handover.py. Other jobs may have inherited it.
if [[ -n ${LLM_FOUNDRY_RESTARTS-} ]] && comment=$(squeue --noheader --jobs "$own_job" --format %k); then
    [[ $comment == *continues:* ]] || unset LLM_FOUNDRY_RESTARTS LLM_FOUNDRY_COMMAND LLM_FOUNDRY_ARRAY
fi
restarts=$((${LLM_FOUNDRY_RESTARTS:-0} + ${SLURM_RESTART_COUNT:-0}))
if [[ -n ${LLM_FOUNDRY_COMMAND-} && ${SLURM_TASK_PID:-$$} == "$$" ]]; then eval "set -- $LLM_FOUNDRY_COMMAND"; fi
if [[ -n ${LLM_FOUNDRY_ARRAY-} ]]; then
    read -r SLURM_ARRAY_TASK_MIN SLURM_ARRAY_TASK_MAX SLURM_ARRAY_TASK_COUNT <<<"$LLM_FOUNDRY_ARRAY"
    export SLURM_ARRAY_TASK_MIN SLURM_ARRAY_TASK_MAX SLURM_ARRAY_TASK_COUNT
fi
unset LLM_FOUNDRY_NESTED LLM_FOUNDRY_RESTARTS LLM_FOUNDRY_COMMAND LLM_FOUNDRY_ARRAY
command=${*@Q} stop_requested='' cancelled='' job_folder='' child=''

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
    # A stage's thousand array tasks must not all ask Slurm. They are told their time, and those with GPUs are few.
    if [[ -n ${SLURM_JOB_ID-} && ($mode == ranks || -z ${SLURM_ARRAY_TASK_ID-} || -n ${SLURM_GPUS_ON_NODE-}) ]]; then
        clock=$(squeue --noheader --jobs "$own_job" --format '%L %l') && left=$(seconds_in "${clock% *}")
        local cpus=${SLURM_CPUS_ON_NODE-1} # on an exclusive node, more than the memory was meant for
        ((${SLURM_NTASKS:-1} > SLURM_JOB_NUM_NODES)) || [[ $mode == ranks ]] || cpus=${SLURM_CPUS_PER_TASK:-$cpus}
        # With these, tools/status.py can say how to submit the same job again.
        local again=(--partition "$SLURM_JOB_PARTITION" --nodes "$SLURM_JOB_NUM_NODES" --cpus "$cpus")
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
    if [[ ${FOUNDRY[offline]} == yes && -n ${SLURM_JOB_ID-}${_CONDOR_JOB_AD-} ]]; then # not on a login node
        export LLM_FOUNDRY_OFFLINE=yes HF_HUB_OFFLINE=1 WANDB_MODE=offline
    fi
    ulimit -c 0
    set_deadline
}

# Tell whether Slurm is ending this job for its time limit or for another job, and will not requeue it.
is_cut_off() {
    local job
    [[ -n ${SLURM_JOB_ID-} ]] && job=$(scontrol --oneliner show job "$own_job") || return
    [[ $job == *" Reason=TimeLimit "* || ($job == *" Requeue=0 "* && $job == *" PreemptTime="[0-9]*) ]]
}

# Slurm knows of a scancel or a lost node before its signal arrives here. That signal must not end the question.
is_cancelled() {
    local state
    [[ -n $cancelled || -z ${SLURM_JOB_ID-} ]] ||
        state=$(trap '' TERM && squeue --noheader --jobs "$own_job" --states all --format %T)
    [[ -n $cancelled || ${state-} == @(COMPLETING|CANCELLED|NODE_FAIL|PENDING) ]] && ! is_cut_off
}

await_end() {
    sleep 60 & # until Slurm ends this run
    wait
    exit $UNFINISHED
}

hand_over() {
    local python successor
    python=$(command -v python || command -v python3) || return
    successor=$(
        trap '' TERM
        LLM_FOUNDRY_COMMAND=$command exec "$python" -P "$FOUNDRY_ROOT/shared/scheduler/handover.py" $$ $((restarts + 1))
    ) || return
    if is_cancelled; then
        scancel "$successor"
        exit 143
    fi
    echo "Job $successor continues job $own_job, in this log. To end it: foundry cancel $own_job" >&2
    # The rest of a job file must not go on with unfinished work.
    if [[ ${SLURM_TASK_PID:-$$} != "$$" ]] && scancel "$own_job"; then await_end; fi
    # One failed task would end all that waits for its array's success.
    if [[ -n ${SLURM_ARRAY_TASK_ID-} ]]; then exit 0; fi
    exit $UNFINISHED
}

restart() {
    remove_job_folder
    if is_cancelled; then exit 143; fi
    if [[ -z ${SLURM_JOB_ID-} ]]; then
        echo "The work is saved, and not finished. The same command continues it." >&2
    elif ((restarts >= FOUNDRY[max_requeues])); then
        foundry_warn "The job has restarted $restarts times (max_requeues). The same command continues the work."
    else
        if [[ ${FOUNDRY[requeue]} == yes && -z $cancelled ]]; then
            echo "Requeueing job $own_job." >&2
            if scontrol requeue "$own_job"; then await_end; fi
            if is_cancelled; then exit 143; fi # requeued after all, by a controller too busy to say so
        fi
        hand_over || foundry_warn "The work is saved, and not finished. Submit the same command again on a login node."
    fi
    exit $UNFINISHED
}

if (($# < 2)) || [[ $1 != task && $1 != ranks ]]; then
    foundry_error "usage: foundry-job task|ranks SCRIPT [ARGUMENT...]" || exit
fi
mode=$1 script=$2
shift 2
[[ $script == /* || ! -f $FOUNDRY_ROOT/$script ]] || script=$FOUNDRY_ROOT/$script

foundry_load >&2 || exit
if grep -qs '^PREFERS_VLLM = True' "$script"; then foundry_prefer_vllm >&2; fi
prepare_environment || exit
foundry_launcher "$mode" "$script" || exit
[[ -z $cancelled ]] || exit 143

# A secret that the ranks share. It is not exported, since Slurm would store it with any job that this one submits.
ranks_key=
[[ $mode == task ]] || ranks_key=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')
# In the background, because a trap waits for a command in the foreground.
LLM_FOUNDRY_RANKS_KEY=$ranks_key "${FOUNDRY_LAUNCHER[@]}" "$script" "$@" &
child=$!
while kill -0 "$child" 2>/dev/null; do wait "$child"; done # a trap also ends a wait
wait "$child"
status=$?

if [[ -z $nested && -e $job_folder/stopped ]] && ((status == 0 || status == UNFINISHED)); then restart; fi
# srun ends with 0 when it has lost a node.
if [[ -n $cancelled ]] || { [[ $mode == ranks && $status == 0 ]] && is_cancelled; }; then exit 143; fi
exit "$status"
