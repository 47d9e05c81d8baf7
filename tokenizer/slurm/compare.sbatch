#!/usr/bin/env bash
# Compare tokenizers.
#   sbatch tokenizer/slurm/compare.sbatch --tokenizers tok other --input held-out --output compared
#SBATCH --job-name=compare
#SBATCH --nodes=1
#SBATCH --cpus-per-task=1
#SBATCH --mem=8G
#SBATCH --time=1:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task tokenizer/compare.py "$@"
