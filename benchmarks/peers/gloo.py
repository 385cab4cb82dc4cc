"""gloo.py RANKS MEGABYTES: time PyTorch's all-reduce between processes on loopback."""

import json
import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist

WARMUP, ROUNDS = 2, 7


def run(rank: int, ranks: int, megabytes: int, folder: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    gradient = torch.ones(megabytes * 250_000)
    seconds = torch.zeros(WARMUP + ROUNDS)
    for index in range(len(seconds)):
        dist.barrier()
        began = time.perf_counter()
        dist.all_reduce(gradient)
        seconds[index] = time.perf_counter() - began
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    if rank == 0:
        print(json.dumps({"ranks": ranks, "seconds": statistics.median(seconds[WARMUP:].tolist())}))
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    count, size = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as meeting_place:
        torch.multiprocessing.start_processes(run, (count, size, meeting_place), count, start_method="fork")
