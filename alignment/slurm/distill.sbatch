#!/usr/bin/env bash
# Distillation, with one rank per GPU. It saves before the time limit, and continues until it is finished.
#   sbatch --gres=gpu:4 --mem=256G alignment/slurm/distill.sbatch --model M --teacher T --input IN --output OUT
#SBATCH --job-name=distill
#SBATCH --nodes=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=8:00:00
#SBATCH --signal=B:USR1@90
#SBATCH --open-mode=append
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job ranks alignment/distill.py "$@"
