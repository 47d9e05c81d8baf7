#!/usr/bin/env bash
# Train a SentencePiece tokenizer.
#   sbatch tokenizer/slurm/train_sentencepiece.sbatch --input unique --output tok
#SBATCH --job-name=train_sentencepiece
#SBATCH --nodes=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=128G
#SBATCH --time=8:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task tokenizer/train_sentencepiece.py "$@"
