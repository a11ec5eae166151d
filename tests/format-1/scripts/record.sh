# shellcheck shell=bash
# Sourced by the job scripts of hpcckpt run 1bea2fac. It opens a launch's record before any
# set-up, and closes one that the ranks could not. It needs no Python, which may be what failed.
: "${run_dir:?}"
record='' cause='' launcher='' signal=''
exec 3>&1

timestamp() {
    local now
    now=$(date -u +%Y-%m-%dT%H:%M:%S.%6N+00:00)
    echo "${now/.6N/}" # BSD's date has no fractions.
}

json_text() {
    printf '"%s"' "$(printf %s "$1" | tr '\t\n\r' '   ' | sed 's/[\\"]/\\&/g')"
}

open_record() {
    local started path number=0 args='{"hpc": false, "num_checkpoints_write": 1, "num_checkpoints_read": 0, "num_processes": 2}'
    started=$(timestamp) phase=$1
    [[ $phase == write ]] || args='{"hpc": false, "num_checkpoints_write": 0, "num_checkpoints_read": 1, "num_processes": 2}'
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
    printf '%s\n' '{' '  "status": "running",' '  "error": null,' '  "invocation_end_time": null,' \
        '  "format": 1,' '  "run_id": "1bea2fac",' "  \"phase\": \"$phase\"," \
        "  \"invocation_start_time\": \"$started\"," '  "time_limit_seconds": 6300,' \
        "  \"job_id\": $(json_text "$$@$HOSTNAME")," \
        "  \"script_host\": $(json_text "$HOSTNAME")," "  \"args\": $args" '}' \
        >"$record/.draft" && mv "$record/.draft" "$record/metadata.json" || exit 1
    exec > >(trap '' HUP INT TERM && exec tee -a "logs/${path##*/}.log" >&3) 2>&1
    cause="the $phase script ended early"
}

record_is() {
    ls "$record" >/dev/null # Makes NFS forget a file that another node has replaced.
    [[ $(sed -n '2{p;q;}' "$record/metadata.json") == *"\"$1\""* ]]
}

close_record() {
    if [[ -z $record ]] || ! record_is running; then return; fi
    {
        printf '{\n  "status": "%s",\n  "error": %s,\n  "invocation_end_time": "%s",\n' \
            "$1" "$(json_text "$cause")" "$(timestamp)"
        tail -n +5 "$record/metadata.json"
    } >"$record/.draft" && mv "$record/.draft" "$record/metadata.json"
    echo "hpcckpt: $cause"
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

# Succeeds only if the ranks recorded success. $1 is the status of a record that they left open.
attempt() {
    local status=$1 code
    shift
    "$@" --launch "$record" &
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
    launcher=''
    close_record "$status"
    [[ -z $signal ]] || exit 1
    record_is ok
}

launch() {
    attempt failed "$@" || exit 1
}

launch_elastic() {
    local relaunches=$1
    shift
    while ((relaunches-- > 0)); do
        attempt stopped "$@" --restartable && return
        record_is stopped || exit 1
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
trap 'close_record failed' EXIT
trap : PIPE # A closed terminal must not end the script before it has closed its record.
