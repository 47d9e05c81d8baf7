#!/usr/bin/env bash
# Set documents aside for validation.
#   sbatch data/slurm/split.sbatch --input tokens --output split
#SBATCH --job-name=split
#SBATCH --nodes=1
#SBATCH --cpus-per-task=1
#SBATCH --mem=8G
#SBATCH --time=1:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task data/tokenization/split.py "$@"
