#!/bin/bash
# Usage: sbatch --nodes 32 examples/cluster.sbatch [OPTION OF xferbench cluster]...
# Where GPUs must be asked for, add --gpus-per-node 8 to sbatch's options.
#SBATCH --job-name=xferbench
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=30
#SBATCH --no-kill
set -uo pipefail

xferbench=${XFERBENCH:-xferbench}
name=xferbench-$SLURM_JOB_ID

# A fresh secret, which srun hands to the tasks in their environment.
XFERBENCH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export XFERBENCH_TOKEN

# A host that fails must not end the others' run.
srun --no-kill --kill-on-bad-exit=0 --wait=0 --cpu-bind=none "$xferbench" cluster --output "$name.json" "$@"
status=$?

if [[ -f $name.json ]]; then
    "$xferbench" report "$name.json" --output "$name.html"
    "$xferbench" report "$name.json" --format exclude --output "$name.exclude"
fi
exit "$status"
