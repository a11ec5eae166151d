#!/bin/bash -l
#PBS -N hpcckpt-0123abcd-write
#PBS -l select=2:system=sophia:mpiprocs=8
#PBS -l walltime=00:25:00
#PBS -A PROJECT
#PBS -q by-node
#PBS -o /home/user/run/logs/write.out
#PBS -j oe
#PBS -W umask=022
#PBS -r n
#PBS -l place=scatter
#PBS -l filesystems=home:eagle
#PBS -k doe

# hpcckpt run 0123abcd: write.sh. The settings are in plan.json, beside this script.
# shellcheck disable=SC2016,SC2034,SC2154 source=/dev/null
run_dir=/home/user/run run_id=0123abcd
source "$run_dir/record.sh" || exit 1
open_record write

set_up 'module use /soft/modulefiles'
set_up 'module load compilers/openmpi'
require /env/bin/python -c 'import hpcckpt, mpi4py'

launch mpiexec -n 16 --map-by ppr:8:node:pe=16 --bind-to core "${export_flags[@]}" --hostfile "$PBS_NODEFILE" \
    /env/bin/python -m hpcckpt.ranks "$run_dir" write
