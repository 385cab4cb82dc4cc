"""Time the online loop of the PyTorch reference for one robot, and print one JSON line as `lockstep bench policy` does.

    python latency.py --config small --threads 2

Its inputs are already encoded and normalised, which lockstep's are not.
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from dataclasses import replace

import torch

from bench import positive, random_batch
from fact import CONFIGS, Fact

WARMUP = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--config", choices=CONFIGS, default="base")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--chunks", type=positive, default=10)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    cfg = replace(CONFIGS[args.config], blocks=1)
    model = Fact(cfg).to(args.device).eval()
    batch = random_batch(cfg, 1, torch.Generator(args.device).manual_seed(0))
    assert batch.tactile is not None

    planning, refining = [], []
    with torch.inference_mode():
        for _ in range(WARMUP + args.chunks):
            began = time.perf_counter()
            plan = model.plan(batch.obs, torch.randn_like(batch.target))
            chunk = model.refine(batch.obs, plan, batch.tactile, 0, plan.flow[:, :, 0])
            chunk.cpu()
            planning.append(time.perf_counter() - began)
            for offset in range(cfg.refine_every, cfg.horizon, cfg.refine_every):
                began = time.perf_counter()
                chunk = model.refine(batch.obs, plan, batch.tactile, offset, chunk)
                chunk.cpu()
                refining.append(time.perf_counter() - began)
    print(json.dumps({
        "config": args.config, "torch": torch.__version__, "device": args.device, "threads": args.threads,
        "chunk_seconds": statistics.median(planning[WARMUP:]),
        "refinement_seconds": statistics.median(refining[WARMUP * len(refining) // len(planning) :]),
    }))


if __name__ == "__main__":
    main()
