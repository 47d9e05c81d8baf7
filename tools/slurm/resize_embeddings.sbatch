#!/usr/bin/env bash
# More or fewer rows in a model's embedding and head.
#   sbatch tools/slurm/resize_embeddings.sbatch --model model --pad-to-multiple-of 128 --output resized
#SBATCH --job-name=resize_embeddings
#SBATCH --nodes=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=32G
#SBATCH --time=1:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task tools/resize_embeddings.py "$@"
