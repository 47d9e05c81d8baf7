#!/usr/bin/env bash
# A new tokenizer on a trained model, on CPUs. With --input, which learns the new rows, give sbatch --gpus 1.
#   sbatch merge/slurm/transplant.sbatch --model base --tokenizer tok --output transplanted
#SBATCH --job-name=transplant
#SBATCH --nodes=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=4:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task merge/transplant.py "$@"
