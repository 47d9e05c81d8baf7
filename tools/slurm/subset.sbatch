#!/usr/bin/env bash
# Choose packed rows up to a budget of tokens.
#   sbatch tools/slurm/subset.sbatch --input packed --output packed-5b --tokens 5.3b
#SBATCH --job-name=subset
#SBATCH --nodes=1
#SBATCH --cpus-per-task=1
#SBATCH --mem=16G
#SBATCH --time=1:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task tools/subset.py "$@"
