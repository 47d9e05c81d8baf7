#!/usr/bin/env bash
# Thresholds from clean text.
#   sbatch data/slurm/calibrate.sbatch --input wikipedia --output thresholds --language bn
#SBATCH --job-name=calibrate
#SBATCH --nodes=1
#SBATCH --cpus-per-task=1
#SBATCH --mem=16G
#SBATCH --time=2:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task data/filters/calibrate.py "$@"
