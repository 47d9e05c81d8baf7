#!/usr/bin/env bash
# A model's replies to a few prompts, and its speed, on one GPU.
#   sbatch tools/slurm/try_model.sbatch --model assistant --time-batches 1 8 32 --output replies.json
#SBATCH --job-name=try_model
#SBATCH --nodes=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=1:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task tools/try_model.py "$@"
