#!/usr/bin/env bash
# Train a byte-level BPE tokenizer.
#   sbatch tokenizer/slurm/train_bpe.sbatch --input unique --output tok
#SBATCH --job-name=train_bpe
#SBATCH --nodes=1
#SBATCH --cpus-per-task=32
#SBATCH --mem=128G
#SBATCH --time=8:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task tokenizer/train_bpe.py "$@"
