#!/bin/bash -l
#PBS -N hpcckpt-0123abcd-write
#PBS -l select=2:ncpus=128:mpiprocs=8:mem=235GB
#PBS -l walltime=00:35:00
#PBS -A PROJECT
#PBS -q main
#PBS -o /home/user/run/logs/write.out
#PBS -j oe
#PBS -W umask=022
#PBS -r n

# hpcckpt run 0123abcd: write.sh. The settings are in plan.json, beside this script.
# shellcheck disable=SC2016,SC2034,SC2154 source=/dev/null
run_dir=/home/user/run run_id=0123abcd
source "$run_dir/record.sh" || exit 1
open_record write

set_up 'module load gcc cray-mpich'
set_up 'export TMPDIR="/glade/derecho/scratch/$USER/tmp" && mkdir -p "$TMPDIR"'
require /env/bin/python -c 'import hpcckpt, mpi4py'

launch mpiexec -n 16 --ppn 8 --depth 16 --cpu-bind depth --no-transfer \
    /env/bin/python -m hpcckpt.ranks "$run_dir" write
