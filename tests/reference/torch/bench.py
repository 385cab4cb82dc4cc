"""Time training steps of the PyTorch reference on random data and print one JSON line.

    python bench.py --config tiny --device cpu --batch 4 --steps 10 --threads 1
    torchrun --standalone --nproc-per-node 8 bench.py --config base --device cuda --compile
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import statistics
import sys
import time
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fact import CONFIGS, Batch, Config, Draws, Fact, Observation, Optimizer, Recipe, flops_per_sample


def random_batch(cfg: Config, size: int, rng: torch.Generator) -> Batch:
    """Full-length samples of a 62-dimensional robot, on the generator's device."""
    source = {"generator": rng, "device": rng.device}

    def uniform(*shape: int) -> torch.Tensor:
        return 2 * torch.rand(size, cfg.blocks, *shape, **source) - 1

    def true(count: int) -> torch.Tensor:
        return torch.ones(size, count, dtype=torch.bool, device=rng.device)

    dims = true(cfg.width) & (torch.arange(cfg.width, device=rng.device) < 62)
    obs = Observation(torch.randn(size, cfg.blocks, *cfg.latent, **source), uniform(cfg.width), dims, dims)
    if cfg.use_text:
        text = torch.randn(size, cfg.text_len, cfg.text_dim, **source)
        obs = obs._replace(text=text, text_mask=true(cfg.text_len))
    offset = cfg.refine_every * torch.randint(cfg.horizon // cfg.refine_every, (size, cfg.blocks), **source)
    tactile = uniform(cfg.tactile_frames, cfg.fingers, cfg.tactile_channels)
    return Batch(obs, uniform(2, cfg.horizon, cfg.width), true(cfg.blocks), tactile, offset)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def peak_memory(device: torch.device) -> int:
    """Bytes: allocated tensors on CUDA, the process's resident set on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--config", choices=CONFIGS, default="base")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch", type=positive, default=4, help="samples per rank")
    parser.add_argument("--steps", type=positive, default=20, help="timed steps")
    parser.add_argument("--warmup", type=positive, default=3, help="untimed steps before them")
    parser.add_argument("--threads", type=positive, default=1, help="CPU threads per rank")
    parser.add_argument("--memory-steps", type=positive, help="override the config's rollout length")
    parser.add_argument("--no-force", action="store_true", help="train the coarse stage alone")
    parser.add_argument("--compile", action="store_true", help="torch.compile every transformer layer")
    parser.add_argument("--tf32", action="store_true", help="let the fp32 force stage use TF32 products")
    args = parser.parse_args()
    cuda = args.device == "cuda"
    if cuda and not torch.cuda.is_available():
        parser.error("no CUDA device is available")

    rank, world = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0"))) if cuda else torch.device("cpu")
    torch.set_num_threads(args.threads)
    if cuda:
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high" if args.tf32 else "highest")
    if world > 1:
        dist.init_process_group("nccl" if cuda else "gloo")

    cfg = CONFIGS[args.config]
    cfg = replace(cfg, memory_steps=args.memory_steps or cfg.memory_steps, use_force=not args.no_force)
    torch.manual_seed(0)
    model = Fact(cfg).to(device)
    if args.compile:
        for layer in [*model.coarse.layers, *(model.force.layers if cfg.use_force else [])]:
            layer.compile(dynamic=False)
    optimizer = Optimizer(model, Recipe())
    trained = model
    if world > 1:
        trained = DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)
    rng = torch.Generator(device).manual_seed(1 + rank)
    batch = random_batch(cfg, args.batch, rng)

    def mark() -> torch.cuda.Event | float:
        if not cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)  # events let the host run ahead of the device
        event.record()
        return event

    marks, norms = [mark()], []
    for step in range(args.warmup + args.steps):
        loss = trained(batch, Draws.sample(cfg, args.batch, rng))["total"].mean()
        loss.backward()
        norms.append(optimizer.step(step))
        marks.append(mark())
    if cuda:
        torch.cuda.synchronize()
    spans = zip(marks[args.warmup :], marks[args.warmup + 1 :])
    seconds = statistics.median(b - a if isinstance(a, float) else a.elapsed_time(b) / 1000 for a, b in spans)

    worst = torch.tensor([seconds, peak_memory(device)], dtype=torch.float64, device=device)
    if world > 1:
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        dist.destroy_process_group()
    seconds, memory = worst.tolist()
    if rank == 0:
        print(json.dumps({
            "config": args.config, "force": cfg.use_force, "memory_steps": cfg.memory_steps,
            "params": sum(p.numel() for p in model.parameters()), "torch": torch.__version__,
            "device": torch.cuda.get_device_name(device) if cuda else "cpu",
            "precision": ("bf16+tf32" if args.tf32 else "bf16+fp32") if cuda else "fp32",
            "compile": args.compile, "threads": args.threads,
            "world": world, "batch_per_rank": args.batch, "steps": args.steps,
            "seconds_per_step": round(seconds, 5), "samples_per_s": round(world * args.batch / seconds, 3),
            "tflops_per_rank": round(flops_per_sample(cfg) * args.batch / seconds / 1e12, 4),
            "peak_memory_mib": round(memory / 2**20), "loss": round(loss.item(), 5),
            "skipped_steps": sum(not norm <= optimizer.recipe.skip_norm for norm in norms),
        }))


if __name__ == "__main__":
    main()
