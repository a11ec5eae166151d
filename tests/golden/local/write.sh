#!/usr/bin/env bash

# hpcckpt run 0123abcd: write.sh. The settings are in plan.json, beside this script.
# shellcheck disable=SC2016,SC2034,SC2154 source=/dev/null
run_dir=/home/user/run run_id=0123abcd
source "$run_dir/record.sh" || exit 1
open_record write

require /env/bin/python -c 'import hpcckpt, mpi4py'

launch /home/user/bin/mpiexec -n 2 -ppn 2 -bind-to none -launcher fork -hosts 127.0.0.1 \
    /env/bin/python -m hpcckpt.ranks "$run_dir" write
