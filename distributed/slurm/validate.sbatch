#!/usr/bin/env bash
# A model's loss on held-out data, with one rank per GPU.
#   sbatch distributed/slurm/validate.sbatch --model model --datasets packed/validation
#SBATCH --job-name=validate
#SBATCH --nodes=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=1:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job ranks distributed/validate.py "$@"
