"""Start TensorBoard with each of its two readers, and print what each shows of a run when it has got to each step.

read_tensorboard.py FOLDER STEP[,STEP]...
"""

import json
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import urlencode
from urllib.request import urlopen

PORTS = {"true": 6006, "false": 6007}


def get(port: int, route: str, **query: str) -> Any:
    with urlopen(f"http://127.0.0.1:{port}/data/plugin/scalars/{route}?{urlencode(query)}", timeout=30) as answer:
        return json.load(answer)


def shown(port: int, last_step: int) -> dict[str, list[list[Any]]]:
    """Each tag's steps and values."""
    while True:
        with suppress(OSError, IndexError):
            if get(port, "scalars", run=".", tag="train/loss")[-1][1] == last_step:
                break
        time.sleep(0.2)
    return {tag: [point[1:] for point in get(port, "scalars", run=".", tag=tag)] for tag in get(port, "tags")["."]}


def main(folder: str, steps: str) -> None:
    with ExitStack() as stack:
        for fast, port in PORTS.items():
            flags = [f"--logdir={folder}", f"--port={port}", f"--load_fast={fast}", "--reload_interval=1"]
            command = [sys.executable, "-m", "tensorboard.main", "--samples_per_plugin=scalars=100000", *flags]
            server = stack.enter_context(subprocess.Popen([*command, "--host=127.0.0.1"], stdout=sys.stderr))
            stack.callback(server.terminate)
        for step in steps.split(","):
            print(json.dumps([shown(port, int(step)) for port in PORTS.values()]), flush=True)
            print(f"has step {step}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
