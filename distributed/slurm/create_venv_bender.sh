#!/usr/bin/env bash
# Build one stack's environment on Bender, from the repository's root. --help lists the options.
#   Intel, for A40 nodes and login nodes: sbatch distributed/slurm/create_venv_bender.sh
#   AMD, for A100 nodes:                  sbatch --partition=A100short distributed/slurm/create_venv_bender.sh
#SBATCH --job-name=create_venv
#SBATCH --partition=A40short
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=48G
#SBATCH --time=8:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH
exec bash foundry-job build bender "$@"
