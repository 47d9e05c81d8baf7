#!/usr/bin/env bash
# Have a model write its own replay data, on all of one node's GPUs. It continues after each time limit.
#   sbatch synthetic/slurm/replay.sbatch --model M --kind chats --count 50000 --output OUT
#   sbatch --gres=gpu:4 --cpus-per-task=32 --mem=192G synthetic/slurm/replay.sbatch --tensor-parallel 2 ...
#SBATCH --job-name=replay
#SBATCH --nodes=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=48G
#SBATCH --time=8:00:00
#SBATCH --signal=B:USR1@90
#SBATCH --open-mode=append
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task synthetic/replay.py "$@"
