#!/bin/bash
# sbatch examples/slurm.sbatch
#SBATCH --job-name=collective
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=00:05:00
set -euo pipefail

# srun gives each task its rank and the first host. Across hosts, a secret is all that is missing.
COLLECTIVE_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(16))')
export COLLECTIVE_TOKEN

# For GPUs, add `#SBATCH --gpus-per-node=2` above, and `export COLLECTIVE_DEVICES=cuda` here.
srun --kill-on-bad-exit python examples/hello.py
