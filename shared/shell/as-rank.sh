#!/usr/bin/env bash
# Under srun: give a user's own script the variables that torchrun would, then run it.
export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_STEP_NUM_TASKS LOCAL_RANK=$SLURM_LOCALID
exec "$@"
