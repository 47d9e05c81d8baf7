#!/usr/bin/env bash
# Pack documents into rows.
#   sbatch data/slurm/pack.sbatch --input split/train --output packed --seq-len 4096
#SBATCH --job-name=pack
#SBATCH --nodes=1
#SBATCH --cpus-per-task=1
#SBATCH --mem=64G
#SBATCH --time=4:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task data/tokenization/pack.py "$@"
