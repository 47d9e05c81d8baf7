#!/usr/bin/env bash
# Check the software on GPU nodes, and the network between them.
#   sbatch --nodes=2 --gres=gpu:4 tools/slurm/doctor.sbatch
#SBATCH --job-name=doctor
#SBATCH --nodes=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=0:15:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job ranks tools/doctor.py "$@"
