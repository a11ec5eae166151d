#!/bin/bash -l
#SBATCH --job-name=hpcckpt-0123abcd-write
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=72
#SBATCH --time=00:40:00
#SBATCH --account=PROJECT
#SBATCH --partition=normal
#SBATCH --output="/home/user/run/logs/write.out"
#SBATCH --open-mode=append
#SBATCH --no-requeue
#SBATCH --uenv-passthrough=use

# hpcckpt run 0123abcd: write.sh. The settings are in plan.json, beside this script.
# shellcheck disable=SC2016,SC2034,SC2154 source=/dev/null
run_dir=/home/user/run run_id=0123abcd
source "$run_dir/record.sh" || exit 1
open_record write

unset SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU SLURM_MEM_PER_NODE
require /env/bin/python -c 'import hpcckpt, mpi4py'

launch srun --nodes=2 --ntasks=8 --ntasks-per-node=4 --cpus-per-task=72 --cpu-bind=cores --kill-on-bad-exit=1 --export=ALL \
    /env/bin/python -m hpcckpt.ranks "$run_dir" write
