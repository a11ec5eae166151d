#!/bin/bash -l
#PBS -N hpcckpt-0123abcd-write
#PBS -l select=2:ncpus=4:mpiprocs=4
#PBS -l walltime=00:40:00
#PBS -A PROJECT
#PBS -o /home/user/run/logs/write.out
#PBS -j oe
#PBS -W umask=022
#PBS -r n
#PBS -l place=scatter:excl

# hpcckpt run 0123abcd: write.sh. The settings are in plan.json, beside this script.
# shellcheck disable=SC2016,SC2034,SC2154 source=/dev/null
run_dir=/home/user/run run_id=0123abcd
source "$run_dir/record.sh" || exit 1
open_record write

require /env/bin/python -c 'import hpcckpt, mpi4py'

launch /home/user/bin/mpiexec -n 8 -ppn 4 -bind-to none \
    /env/bin/python -m hpcckpt.ranks "$run_dir" write
