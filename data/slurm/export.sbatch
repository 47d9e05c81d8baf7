#!/usr/bin/env bash
# Write tokens as rows for transformers and TRL.
#   sbatch data/slurm/export.sbatch --input packed --output rows.jsonl
#SBATCH --job-name=export
#SBATCH --nodes=1
#SBATCH --cpus-per-task=1
#SBATCH --mem=8G
#SBATCH --time=8:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task data/tokenization/export.py "$@"
