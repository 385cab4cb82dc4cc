"""What snapshots cost a training run."""

import signal
import statistics
import subprocess
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from watching import metrics

MARK = "perf/snapshot_seconds"


def cost(lockstep: Path, preset: str, snapshots: int) -> dict[str, float]:
    """Trains on the CPU, 4 samples a step, for so many snapshots after the first two, which also allocate memory.

    A snapshot's cost is the time by which the step after it, with the pause before that, exceeds the two steps around it.
    """
    settings = ["device=cpu", "batch.global=4", "batch.micro=4", "checkpoint.every=0", "eval.every=0"]
    with tempfile.TemporaryDirectory(dir=".") as folder:
        data, run = f"{folder}/data", f"{folder}/run"
        subprocess.run([lockstep, "data", "synth", "--out", data, "--episodes=4"], stdout=subprocess.DEVNULL, check=True)
        command = [str(lockstep), "train", preset, "--data", data, "--run", run, "--steps=100000", "--video-steps=0"]
        rows: list[dict[str, Any]] = []
        with subprocess.Popen(command + [f"--set={setting}" for setting in settings]) as job:
            while sum(MARK in row for row in rows[:-1]) < snapshots + 2:
                if job.poll() is not None:
                    raise SystemExit(f"{preset} has ended early")
                time.sleep(10)
                rows = metrics(lockstep, run)
            job.send_signal(signal.SIGTERM)
    seconds = [0.0] + [later["perf/timestamp"] - row["perf/timestamp"] for row, later in pairwise(rows)]
    marked = [index for index, row in enumerate(rows[:-1]) if MARK in row][1:]
    return {
        "seconds": statistics.mean(seconds[at] - (seconds[at - 1] + seconds[at + 1]) / 2 for at in marked[1:]),
        "seconds_between": sum(seconds[marked[0] + 1 : marked[-1] + 1]) / (len(marked) - 1),
        "steps_between": (marked[-1] - marked[0]) / (len(marked) - 1),
    }
