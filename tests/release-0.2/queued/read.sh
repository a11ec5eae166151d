#!/bin/bash -l
#SBATCH --job-name=hpcckpt-ccee1285-read
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=00:15:00
#SBATCH --output="/home/user/run/logs/read.out"
#SBATCH --open-mode=append
#SBATCH --no-requeue
#SBATCH --kill-on-invalid-dep=yes
#SBATCH --exclusive
#SBATCH --mem=0

# hpcckpt run ccee1285: read.sh. The settings are in plan.json, beside this script.
# shellcheck disable=SC2016 source=/dev/null
run_dir=/home/user/run
source "$run_dir/record.sh" || exit 1
open_record read

unset SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU SLURM_MEM_PER_NODE
require /env/bin/python -c 'import hpcckpt, mpi4py'

launch srun --nodes=2 --ntasks=2 --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit=1 --export=ALL --mpi=pmi2 \
    /env/bin/python -m hpcckpt.ranks "$run_dir" read
srun --nodes=2 --ntasks=2 --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit=1 --export=ALL --mpi=pmi2 \
    /env/bin/python -m hpcckpt.clean_up "$run_dir" || true
/env/bin/python -m hpcckpt clean-after-read "$run_dir" || true
