#!/bin/bash -l
#SBATCH --job-name=hpcckpt-0123abcd-read
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=7
#SBATCH --time=00:35:00
#SBATCH --account=PROJECT
#SBATCH --partition=batch
#SBATCH --output="/home/user/run/logs/read.out"
#SBATCH --open-mode=append
#SBATCH --no-requeue
#SBATCH --kill-on-invalid-dep=yes
#SBATCH --gpus-per-node=8

# hpcckpt run 0123abcd: read.sh. The settings are in plan.json, beside this script.
# shellcheck disable=SC2016,SC2034,SC2154 source=/dev/null
run_dir=/home/user/run run_id=0123abcd
source "$run_dir/record.sh" || exit 1
open_record read

set_up 'module load PrgEnv-gnu/8.7.0'
set_up 'module load cpe/26.03'
set_up 'module load miniforge3/23.11.0-0'
set_up 'export LD_LIBRARY_PATH="$CRAY_LD_LIBRARY_PATH:$LD_LIBRARY_PATH"'
set_up 'module load rocm/7.2.0'
set_up 'module load craype-accel-amd-gfx90a'
set_up 'export LD_LIBRARY_PATH="$CRAY_LD_LIBRARY_PATH:$LD_LIBRARY_PATH"'
export NCCL_SOCKET_IFNAME=hsn
unset SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU SLURM_MEM_PER_NODE
require /env/bin/python -c 'import hpcckpt, mpi4py'

launch srun --nodes=3 --ntasks=24 --ntasks-per-node=8 --cpus-per-task=7 --cpu-bind=cores --kill-on-bad-exit=1 --export=ALL \
    /env/bin/python -m hpcckpt.ranks "$run_dir" read
srun --nodes=3 --ntasks=24 --ntasks-per-node=8 --cpus-per-task=7 --cpu-bind=cores --kill-on-bad-exit=1 --export=ALL \
    /env/bin/python -m hpcckpt.clean_up "$run_dir" || true
/env/bin/python -m hpcckpt clean-after-read "$run_dir" || true
