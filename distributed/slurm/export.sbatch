#!/usr/bin/env bash
# A checkpoint as a transformers model. It needs memory for one float32 model.
#   sbatch distributed/slurm/export.sbatch --checkpoint checkpoints --output exported
#SBATCH --job-name=export
#SBATCH --nodes=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=96G
#SBATCH --time=1:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task distributed/export.py "$@"
