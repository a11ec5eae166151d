#!/usr/bin/env bash

# hpcckpt run 1bea2fac: write.sh. The settings are in plan.json, beside this script.
# shellcheck disable=SC2016 source=/dev/null
run_dir=/home/user/run
source "$run_dir/record.sh" || exit 1
open_record write

require python3 -c 'import hpcckpt, mpi4py'

launch mpiexec -n 2 -ppn 2 -bind-to none -launcher fork -hosts 127.0.0.1 \
    python3 -m hpcckpt.ranks "$run_dir" write
