#!/usr/bin/env bash
# A whole recipe in one job. For a job per step, run tools/run.py --executor slurm on a login node.
#   sbatch tools/slurm/run.sbatch quickstart --output runs/first
#SBATCH --job-name=run
#SBATCH --nodes=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=8:00:00
#SBATCH --signal=B:USR1@90
#SBATCH --open-mode=append
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task tools/run.py "$@"
