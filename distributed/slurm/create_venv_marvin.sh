#!/usr/bin/env bash
# Build one stack's environment on Marvin, from the repository's root. --help lists the options.
#   AMD, for GPU jobs:                   sbatch --account=ACCOUNT distributed/slurm/create_venv_marvin.sh
#   Intel, for login nodes and CPU jobs: bash distributed/slurm/create_venv_marvin.sh
#SBATCH --job-name=create_venv
#SBATCH --partition=sgpu_short
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=16
#SBATCH --mem=96G
#SBATCH --time=6:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH
exec bash foundry-job build marvin "$@"
