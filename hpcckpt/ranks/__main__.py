"""One rank: python -m hpcckpt.ranks RUN write|read [--launch DIR] [--restartable]"""

import argparse
import os
import sys
from pathlib import Path

from hpcckpt.errors import Failure
from hpcckpt.ranks.watchdog import Watchdog
from hpcckpt.records.launch import Launch
from hpcckpt.records.rundir import RunDir

# Without these, MPI listens on all of the machine's networks even if every rank is local.
_ONE_MACHINE_ONLY = {
    "UCX_TLS": "self,sm",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hpcckpt.ranks")
    parser.add_argument("run_dir")
    parser.add_argument("phase", choices=["write", "read"])
    parser.add_argument("--launch", type=Path, help="the record that the job script opened")
    parser.add_argument("--restartable", action="store_true", help="the script will relaunch")
    args = parser.parse_args()
    try:
        run = RunDir.open(args.run_dir)
    except Failure as error:
        sys.exit(f"hpcckpt: {error}")
    # A launcher need not pass the script's umask on. Only the owner may write among the
    # checkpoints, since reading one of PyTorch's runs the pickle in it.
    os.umask(run.umask | 0o022)
    if run.plan.site.is_local:
        for name, value in _ONE_MACHINE_ONLY.items():
            os.environ.setdefault(name, value)
    launch = Launch(args.launch) if args.launch else None
    elastic = run.plan.settings.elastic and args.restartable
    with Watchdog(args.phase, launch, elastic, run.plan.start_up_timeout) as watchdog:
        # Imported under the watchdog, so that a broken environment is a recorded cause.
        from hpcckpt.ranks.start import run_phase

        run_phase(run, args.phase, watchdog)


main()
