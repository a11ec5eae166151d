#!/bin/bash -l
#PBS -N hpcckpt-0123abcd-job
#PBS -l select=2
#PBS -l walltime=00:45:00
#PBS -A PROJECT
#PBS -q debug
#PBS -o /home/user/run/logs/job.out
#PBS -j oe
#PBS -W umask=022
#PBS -r n
#PBS -l place=scatter
#PBS -l filesystems=home:flare:daos_user_fs
#PBS -k doe

# hpcckpt run 0123abcd: job.sh. The settings are in plan.json, beside this script.
# shellcheck disable=SC2016,SC2034,SC2154 source=/dev/null
run_dir=/home/user/run run_id=0123abcd
source "$run_dir/record.sh" || exit 1
open_record write

set_up 'module use /soft/modulefiles'
set_up 'module load python'
set_up 'module load daos'
set_up 'launch-dfuse.sh pool:cont'
export TMPDIR=/tmp
export MPIR_CVAR_ENABLE_GPU=0
require /env/bin/python -c 'import hpcckpt, mpi4py'

launch_elastic 3 mpiexec -n 24 --ppn 12 --cpu-bind=list:1-8:9-16:17-24:25-32:33-40:41-48:53-60:61-68:69-76:77-84:85-92:93-100 --no-transfer --env TMPDIR=/tmp --no-vni \
    /env/bin/python -m hpcckpt.ranks "$run_dir" write
open_record read

launch mpiexec -n 24 --ppn 12 --cpu-bind=list:1-8:9-16:17-24:25-32:33-40:41-48:53-60:61-68:69-76:77-84:85-92:93-100 --no-transfer --env TMPDIR=/tmp --no-vni \
    /env/bin/python -m hpcckpt.ranks "$run_dir" read
mpiexec -n 24 --ppn 12 --cpu-bind=list:1-8:9-16:17-24:25-32:33-40:41-48:53-60:61-68:69-76:77-84:85-92:93-100 --no-transfer --env TMPDIR=/tmp --no-vni \
    /env/bin/python -m hpcckpt.clean_up "$run_dir" || true
/env/bin/python -m hpcckpt clean-after-read "$run_dir" || true
