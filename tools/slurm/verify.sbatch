#!/usr/bin/env bash
# Compare every file of a run with its checksum.
#   sbatch tools/slurm/verify.sbatch runs/first
#SBATCH --job-name=verify
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=8G
#SBATCH --time=8:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task tools/verify.py "$@"
