"""Write one golden test case for other FACT implementations. README.md lists the tensors.

    python make_golden.py --seed 1 --out ../golden/plain
    python make_golden.py --seed 2 --out ../golden/text --text --blocks 4 --window 1
"""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from bench import positive, random_batch
from fact import Batch, Config, Draws, Fact, Observation, Optimizer, Recipe, TactileVq, metrics

SAMPLES = 4
RECIPE = Recipe(lr=3e-3, warmup_steps=2, total_steps=5, weight_decay=0.1)
LOSS_SCALES = (1.0, 1.0, 100.0, 0.05, 1.0)
OUTCOMES = ("clipped", "clipped", "skipped", "unclipped", "clipped")
MIN_CODE_MARGIN = 1e-4  # a closer call between two codes could go the other way in another backend
ATTEMPTS = 50


class Unsuitable(Exception):
    """This random case is a poor test; the next one from the same stream is tried."""


def tactile_vq(model: Fact) -> TactileVq:
    assert model.force is not None, "every golden case has a force stage"
    return model.force.vq


def randomise(model: Fact) -> None:
    """No parameter keeps a value (0 or 1) that would hide a wrong use of it."""
    for name, p in model.named_parameters():
        if p.ndim == 2 and name.endswith(".weight"):
            torch.nn.init.normal_(p, std=(0.5 if "modulation" in name else 1.0) * p.shape[1] ** -0.5)
        else:
            torch.nn.init.normal_(p, mean=float(name.endswith(("_gain", ".weight"))), std=0.2)
    cfg, vq = model.cfg, tactile_vq(model)
    windows = 2 * torch.rand(1, 1, cfg.tactile_frames, cfg.codes, cfg.tactile_channels) - 1
    with torch.no_grad():
        vq.codebook.copy_(vq(windows)[0][0, 0])  # codes among the encodings, so that many get used


def make_batch(cfg: Config, rng: torch.Generator) -> Batch:
    """Mixed widths, an episode that ends early, short and empty text. Padding holds junk."""
    def first(counts: list[int], length: int) -> Tensor:
        return torch.arange(length) < torch.tensor(counts)[:, None]

    batch = random_batch(cfg, SAMPLES, rng)
    obs = batch.obs._replace(action_mask=first([62, 62, 7, 64], cfg.width),
                             state_mask=first([62, 62, 8, 64], cfg.width))
    if cfg.use_text:
        obs = obs._replace(text_mask=first([cfg.text_len, 3, 1, 0], cfg.text_len))
    blocks = [cfg.blocks, (cfg.blocks + 1) // 2, cfg.blocks, cfg.blocks]
    return batch._replace(obs=obs, block_mask=first(blocks, cfg.blocks))


def online(obs: Observation) -> Observation:
    return obs._replace(latent=obs.latent[:, :1], state=obs.state[:, :1])


def named(prefix: str, tensors: dict[str, object]) -> dict[str, Tensor]:
    """Copies under `prefix.name`, with booleans as uint8. Entries that are not tensors are left out."""
    return {f"{prefix}.{name}": (t.byte() if t.dtype == torch.bool else t).detach().clone().contiguous()
            for name, t in tensors.items() if isinstance(t, Tensor)}


@torch.no_grad()
def check_code_margin(model: Fact, tactile: Tensor) -> None:
    vq = tactile_vq(model)
    z = vq(tactile)[0]
    distance = (z[..., None, :] - vq.codebook).square().sum(-1).sort().values
    if (distance[..., 1] - distance[..., 0]).min() < MIN_CODE_MARGIN:
        raise Unsuitable("two tactile codes are nearly tied")


def evaluate(model: Fact, batch: Batch, draws: Draws, extra: dict[str, Tensor]) -> dict[str, Tensor]:
    """Everything in expected.safetensors. Changes the model's weights."""
    out: dict[str, Tensor] = {}
    obs, vq = online(batch.obs), tactile_vq(model)
    with torch.no_grad():
        flow = torch.lerp(batch.target, draws.noise, draws.tau[..., None, None, None]) * batch.obs.flow_mask()
        velocity, hidden = model.coarse(model.coarse.context(batch.obs), flow, draws.tau)
        memory = model.plan(batch.obs, draws.memory_noise, model.cfg.memory_steps).memory
        z, _, index = vq(batch.tactile)
        out |= named("trace", {"velocity": velocity, "hidden": hidden, "memory": memory, "z": z, "index": index})

        check_code_margin(model, extra["tactile"].flatten(1, 2))
        sampled = model.sample(obs, extra["noise"], extra["tactile"])
        out |= named("sample", sampled) | named("metric", metrics(sampled, obs, batch.target[:, :1]))

        codebook = vq.codebook.clone()
        vq.revive(extra["revive_usage"], extra["revive_noise"])
        out |= named("revive", {"codebook": vq.codebook})
        vq.codebook.copy_(codebook)

    optimizer, losses, norms = Optimizer(model, RECIPE), [], []
    for step, scale in enumerate(extra["loss_scale"]):
        check_code_margin(model, batch.tactile)
        terms = model(batch, draws)
        loss = terms["total"].mean()
        (scale * loss).backward()
        if step == 0:
            out |= named("loss", terms) | named("grad", {n: p.grad for n, p in model.named_parameters()})
        losses.append(loss)
        norms.append(optimizer.step(step))
    outcomes = tuple("skipped" if norm > RECIPE.skip_norm else "clipped" if norm > RECIPE.clip_norm
                     else "unclipped" for norm in norms)
    if outcomes != OUTCOMES:
        raise Unsuitable(f"the steps were {outcomes}")
    lr = torch.tensor([RECIPE.lr_at(step) for step in range(len(norms))])
    out |= named("train", {"loss": torch.stack(losses), "grad_norm": torch.stack(norms), "lr": lr})
    return out | named("final", model.state_dict())


def make_case(cfg: Config) -> dict[str, dict[str, Tensor]]:
    model, rng = Fact(cfg), torch.default_generator
    randomise(model)
    batch, draws = make_batch(cfg, rng), Draws.sample(cfg, SAMPLES, rng)
    draws.tactile_keep[:2, 0] = torch.tensor([True, False])
    windows = (SAMPLES, 1, cfg.horizon // cfg.refine_every, cfg.tactile_frames, cfg.fingers, cfg.tactile_channels)
    extra = {"noise": torch.randn(SAMPLES, 1, 2, cfg.horizon, cfg.width), "tactile": 2 * torch.rand(windows) - 1,
             "revive_usage": torch.tensor([0, 5, 0, 9, 0, 0, 5, 0]),
             "revive_noise": torch.randn(cfg.codes, cfg.code_dim), "loss_scale": torch.tensor(LOSS_SCALES)}
    inputs = (named("obs", batch.obs._asdict()) | named("batch", batch._asdict())
              | named("draws", draws._asdict()) | named("extra", extra))
    weights = {name: p.clone() for name, p in model.state_dict().items()}
    return {"weights": weights, "inputs": inputs, "expected": evaluate(model, batch, draws, extra)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--text", action="store_true")
    parser.add_argument("--blocks", type=positive, default=4)
    parser.add_argument("--window", type=int, default=4)
    args = parser.parse_args()
    if args.window < 0:
        parser.error("--window must be at least 0")

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    cfg = Config(dim=32, layers=2, heads=2, ffn=48, blocks=args.blocks, window=args.window,
                 use_text=args.text, text_len=6, text_dim=20, force_dim=24, force_layers=2, force_heads=3,
                 force_ffn=40, tactile_dropout=0.25, codes=8, code_dim=12, vq_hidden=28)
    for _ in range(ATTEMPTS):
        try:
            files = make_case(cfg)
            break
        except Unsuitable as problem:
            reason = str(problem)
    else:
        raise SystemExit(f"no usable case in {ATTEMPTS} attempts; in the last, {reason}")

    args.out.mkdir(parents=True, exist_ok=True)
    config = {"seed": args.seed, "model": asdict(cfg), "recipe": asdict(RECIPE)}
    (args.out / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    for name, tensors in files.items():
        save_file(tensors, args.out / f"{name}.safetensors")


if __name__ == "__main__":
    main()
