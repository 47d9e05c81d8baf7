#!/usr/bin/env bash
# Tokenizing in a container. Set container_image in personal.conf first.
#   sbatch docs/enroot/encode.sbatch --input unique --output tokens --tokenizer tok
#SBATCH --job-name=encode
#SBATCH --nodes=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=8:00:00
#SBATCH --output=slurm-%x-%j.out

export LLM_FOUNDRY_CLUSTER=enroot
PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task data/tokenization/encode.py "$@"
