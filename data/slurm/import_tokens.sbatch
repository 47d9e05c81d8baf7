#!/usr/bin/env bash
# Importing tokens on one node. For many, add --executor slurm to the script's arguments.
#   sbatch data/slurm/import_tokens.sbatch --input rows.parquet --tokenizer tok --output tokens
#SBATCH --job-name=import_tokens
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=8:00:00
#SBATCH --output=slurm-%x-%j.out
#SBATCH --open-mode=append

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task data/tokenization/import_tokens.py "$@"
