# shellcheck shell=bash
# Sourced by the job scripts of hpcckpt run ccee1285. It opens a launch's record before any
# set-up, and closes one that the ranks could not. Until the ranks start it needs no Python, which
# may be what failed. It only ever writes a record whole; once the ranks have it, Python closes it.
: "${run_dir:?}"
record='' cause='' launcher='' signal=''
exec 3>&1

# What the job makes is as readable as the run directory, whatever umask the scheduler has set.
for who in g o; do
    if [[ -n $(find "$run_dir/." -prune -perm "-$who=rx") ]]; then
        umask "$who+rx"
    else
        umask "$who="
    fi
done

timestamp() {
    local now
    now=$(date -u +%Y-%m-%dT%H:%M:%S.%6N+00:00)
    echo "${now/.6N/}" # BSD's date has no fractions.
}

# Any bytes as a JSON string: without colour codes, control characters or invalid UTF-8.
json_text() {
    local escape=$'\033'
    printf '"%s"' "$(printf %s "$1" | LC_ALL=C tr '\001-\032\034-\037' ' ' |
        LC_ALL=C sed -e "s/$escape\[[0-9;?]*[A-Za-z]//g" -e "s/$escape//g" -e 's/[\\"]/\\&/g' |
        iconv -c -f UTF-8 -t UTF-8)"
}

# Usage: write_record STATUS ERROR END_TIME, the last two as JSON.
write_record() {
    local args='{"hpc": true, "num_checkpoints_write": 2, "num_checkpoints_read": 0, "num_processes": 2}'
    [[ $phase == write ]] || args='{"hpc": true, "num_checkpoints_write": 0, "num_checkpoints_read": 2, "num_processes": 2}'
    printf '%s\n' '{' "  \"status\": \"$1\"," "  \"error\": $2," "  \"invocation_end_time\": $3," \
        '  "format": 1,' '  "run_id": "ccee1285",' "  \"phase\": \"$phase\"," \
        "  \"invocation_start_time\": \"$started\"," '  "time_limit_seconds": 900,' \
        "  \"job_id\": $(json_text "${SLURM_JOB_ID-}")," \
        "  \"script_host\": $(json_text "$HOSTNAME")," "  \"args\": $args" '}' \
        >"$record/.draft" && mv "$record/.draft" "$record/metadata.json"
}

open_record() {
    local path names number=0
    started=$(timestamp) phase=$1
    cd "$run_dir" && mkdir -p invocations logs || exit 1
    for path in invocations/*; do
        if [[ $path =~ /([0-9]+)- ]] && ((10#${BASH_REMATCH[1]} > number)); then
            number=$((10#${BASH_REMATCH[1]}))
        fi
    done
    until printf -v path 'invocations/%03d-%s' $((++number)) "$phase" && mkdir "$path"; do
        [[ -e $path ]] || exit 1
    done
    record=$run_dir/$path
    # The job may have been given another name by hand, and only its name tells it from a later
    # job of the same id. Schedulers call the variable SOMETHING_JOB_NAME or SOMETHING_JOBNAME.
    names=$(env | LC_ALL=C sed -En 's/^[A-Z]+_JOB_?NAME=//p')
    [[ -z $names ]] || printf '%s\n' "$names" >"$record/job-name"
    write_record running null null || exit 1
    exec > >(trap '' HUP INT TERM && exec tee -a "logs/${path##*/}.log" >&3) 2>&1
    cause="the $phase script ended early"
}

# For a record that no rank has touched: `attempt` forgets the record once it has started them.
fail_record() {
    [[ -n $record ]] || return
    write_record failed "$(json_text "$cause")" "\"$(timestamp)\""
    echo "hpcckpt: $cause"
    exit 1 # Even after a set-up line's `exit 0`, so that no read follows.
}

set_up() {
    cause="this set-up line failed: $1"
    set +u # `module` and `conda` read unset variables.
    eval "$1" || exit 1
    set +eu
}

require() {
    local output
    output=$("$@" 2>&1) && return
    echo "$output"
    cause="$* failed: ${output##*$'\n'}"
    exit 1
}

# Starts the ranks. $1 is the status of a record that they leave open. It returns 0 only if they
# recorded success, and 75 if they stopped and can be resumed.
attempt() {
    local status=$1 folder=$record code
    shift
    record=''
    "$@" --launch "$folder" &
    launcher=$! # In the background, since bash runs no trap while it waits in the foreground.
    exec 4> >(read -r || kill -TERM "$launcher") # Ends the ranks if this script is killed outright.
    wait "$launcher"
    code=$?
    cause="the launcher ended with status $code in the $phase phase and no rank recorded why, so one was killed (out of memory?) or never started"
    if [[ -n $signal ]]; then
        wait "$launcher"
        cause="the job received $signal in the $phase phase: it was cancelled or ran out of time"
    fi
    echo >&4 2>/dev/null
    ls "$folder" >/dev/null # Makes NFS forget what it has cached of the folder.
    [[ -e $folder/ok ]] || /env/bin/python -m hpcckpt.records.close "$folder" "$status" "$cause" "$signal"
    code=$?
    launcher=''
    [[ -z $signal ]] || exit 1
    return "$code"
}

launch() {
    attempt failed "$@" || exit 1
}

launch_elastic() {
    local relaunches=$1
    shift
    while ((relaunches-- > 0)); do
        attempt stopped "$@" --restartable && return
        (($? == 75)) || exit 1
        open_record "$phase"
    done
    launch "$@"
}

on_signal() {
    signal=$1 cause="the job received $1 before its ranks started"
    [[ -n $launcher ]] || exit 1
    kill -TERM "$launcher" 2>/dev/null
}

trap 'on_signal SIGTERM' TERM
trap 'on_signal SIGINT' INT
trap 'on_signal SIGHUP' HUP
trap fail_record EXIT
trap : PIPE # A closed terminal must not end the script before it has closed its record.
