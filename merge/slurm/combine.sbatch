#!/usr/bin/env bash
# A merge, on CPUs. Checkpoints as inputs need memory for one float32 model.
#   sbatch merge/slurm/combine.sbatch --method linear --models base instruct --output merged
#SBATCH --job-name=combine
#SBATCH --nodes=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=96G
#SBATCH --time=4:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task merge/combine.py "$@"
