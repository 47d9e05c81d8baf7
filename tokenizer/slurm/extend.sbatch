#!/usr/bin/env bash
# Add tokens for a new language to a model's tokenizer.
#   sbatch tokenizer/slurm/extend.sbatch --tokenizer model --input unique --add 8000 --output tok
#SBATCH --job-name=extend
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=2:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task tokenizer/extend.py "$@"
