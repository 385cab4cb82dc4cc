"""Send a served synthetic policy many requests through openpi-client, and print its memory as one JSON line.

usage: robots.py LOCKSTEP EXPORT REQUESTS
"""

import json
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
from openpi_client.websocket_client_policy import WebsocketClientPolicy

ARM = [0.2, 0, 0.2, 1, 0, 0, 0, 1, 0] + [0.1] * 22
# A connection's requests: each plan has three refinements and one mistake.
ROUNDS, A_ROUND = 20, 5


def resident_mib(pid: int) -> float:
    return int(re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def one_robot(address: str, noise: np.random.Generator) -> None:
    policy = WebsocketClientPolicy(address)
    metadata = policy.get_server_metadata()
    for _ in range(ROUNDS):
        images = {name: noise.integers(0, 256, (480, 640, 3), np.uint8) for name in metadata["cameras"]}
        touch = noise.random(metadata["touch_shape"])
        policy.infer({"images": images, "state": np.array(2 * ARM), "touch": touch})
        for row in metadata["refine_at"]:
            policy.infer({"refine": row, "touch": touch})
        with suppress(RuntimeError):
            policy.infer({"images": images})
    # The client has no method for it.
    policy._ws.close()


def main(lockstep: str, export: str, requests: str) -> None:
    command = [lockstep, "serve", export, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        assert server.stdout
        address, noise, sizes = server.stdout.readline().strip(), np.random.default_rng(0), []
        try:
            for _ in range(int(requests) // (ROUNDS * A_ROUND)):
                one_robot(address, noise)
                sizes.append(resident_mib(server.pid))
        finally:
            server.terminate()
    tenth = len(sizes) // 10
    print(json.dumps({"first_mib": max(sizes[:tenth]), "last_mib": max(sizes[-tenth:])}))


if __name__ == "__main__":
    main(*sys.argv[1:])
