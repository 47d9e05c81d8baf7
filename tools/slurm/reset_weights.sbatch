#!/usr/bin/env bash
# Fresh values for all of a model but its attention.
#   sbatch tools/slurm/reset_weights.sbatch --model model --output reset
#SBATCH --job-name=reset_weights
#SBATCH --nodes=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=32G
#SBATCH --time=1:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task tools/reset_weights.py "$@"
