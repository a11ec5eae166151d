"""The time that MaxText's steps lose to a checkpoint, with and without the launcher.

`make maxtext-bench` runs it, in the environment that has MaxText.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.figures import ratio_row, row
from tests.maxtext.on_cpus import ENVIRONMENT, command

_HALF_PERIOD = 12  # Steps. Stock Orbax's save must end within them.
_LEAD = 2  # MaxText logs a step one step late, so a window opens a little before its save.
_MODEL = {"base_emb_dim": 512, "base_mlp_dim": 2048, "base_num_decoder_layers": 4}


def seconds_lost(folder: Path, launcher: bool, checkpoints: int) -> tuple[float, float]:
    """On the clock, and of CPU: the steps around a save, less as many that follow with none."""
    period = 2 * _HALF_PERIOD
    words = command(
        folder,
        launcher,
        steps=(checkpoints + 1) * period,
        checkpoint_period=period,
        save_checkpoint_on_start=False,
        save_checkpoint_on_completion=False,
        **_MODEL,
    )
    clock, cpu, lines = {}, {}, []
    with subprocess.Popen(
        words, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as training:
        for line in training.stdout:
            lines.append(line)
            if step := re.search(r"completed step: (\d+)", line):
                clock[int(step[1])] = time.time()
                cpu[int(step[1])] = sum(psutil.Process(training.pid).cpu_times()[:2])
    if training.returncode or launcher != any("hpcckpt.direct is on" in line for line in lines):
        sys.exit(f"{words} failed:\n{''.join(lines[-40:])}")
    lost = []
    for saved in range(period, (checkpoints + 1) * period, period):
        start, middle, end = (saved - _LEAD + half * _HALF_PERIOD for half in range(3))
        if (folder / "run/checkpoints" / str(saved)).stat().st_ctime > clock[middle]:
            sys.exit(f"The save of step {saved} outlasted {_HALF_PERIOD} steps. Use a faster disk.")
        lost.append([(at[middle] - at[start]) - (at[end] - at[middle]) for at in (clock, cpu)])
        step_seconds = (clock[end] - clock[middle]) / _HALF_PERIOD
        form = "steps of {:.2f} s lost {:.2f} s, and {:.2f} s of CPU"
        print(f"{launcher=}:", form.format(step_seconds, *lost[-1]), flush=True)
    return tuple(map(statistics.median, zip(*lost, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--checkpoints", type=int, default=9, help="in each training run")
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="on the disk to measure")
    options = parser.parse_args()
    if min(options.rounds, options.checkpoints) < 1:
        parser.error("--rounds and --checkpoints must be at least 1.")
    lost = {False: [], True: []}
    with tempfile.TemporaryDirectory(prefix="hpcckpt-bench-", dir=options.folder.resolve()) as top:
        for number in range(options.rounds):
            for launcher in sorted(lost, reverse=number % 2 == 1):
                with tempfile.TemporaryDirectory(dir=top) as folder:
                    lost[launcher].append(seconds_lost(Path(folder), launcher, options.checkpoints))
    for column, (unit, target) in enumerate((("seconds", 0.5), ("CPU seconds", None))):
        plain, direct = ([pair[column] for pair in lost[launcher]] for launcher in (False, True))
        print(*row(f"plain MaxText, {unit} lost to a checkpoint", plain), sep=" | ")
        print(*row("with the launcher", direct), sep=" | ")
        if min(*plain, *direct) <= 0:
            print("Too noisy for a ratio: a loss is not above zero. Repeat on an idle machine.")
        else:
            print(*ratio_row("launcher / plain", direct, plain, None, target), sep=" | ")


if __name__ == "__main__":
    main()
