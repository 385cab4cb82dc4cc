"""Run lockstep and a peer in turn on the same work, and print each figure beside its target."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import importing
import slow_proxy
import snapshots
import watching

HERE = Path(__file__).resolve().parent
REFERENCE = HERE.parent / "tests/reference/torch"
BASELINES = ("act", "diffusion")
OFFLINE = {"HF_HUB_OFFLINE": "1"}
Figures = dict[str, Any]


def figures(*command: object, **variables: str) -> Figures:
    """The JSON object that a command prints last."""
    done = subprocess.run([*map(str, command)], env=os.environ | variables, stdout=subprocess.PIPE, check=True)
    result: Figures = json.loads(done.stdout.splitlines()[-1])
    print(json.dumps(result), file=sys.stderr, flush=True)
    return result


def peer(script: str, *arguments: object) -> Figures:
    return figures(sys.executable, HERE / "peers" / script, *arguments, PYTHONPATH=str(REFERENCE))


def lerobot(*arguments: object) -> Figures:
    return figures(sys.executable, HERE / "peers/lerobot_side.py", *arguments, **OFFLINE)


def pytorch(*arguments: object) -> Figures:
    return figures(sys.executable, REFERENCE / "bench.py", *arguments)


@dataclass
class Comparison:
    lockstep: Path
    rounds: int
    misses: int = 0

    def ours(self, *arguments: object, **variables: str) -> Figures:
        return figures(self.lockstep, "bench", *arguments, "--json", **variables)

    def in_turn(self, *sides: Callable[[], Figures]) -> list[Figures]:
        """Each side's medians over rounds in which all take a turn, so that a machine's moods hit them alike."""
        rounds = [[side() for side in sides] for _ in range(self.rounds)]
        numbers = [[key for key, value in first.items() if isinstance(value, int | float)] for first in rounds[0]]
        return [{key: statistics.median(r[i][key] for r in rounds) for key in keys} for i, keys in enumerate(numbers)]

    def row(self, what: str, value: float, base: float = 1, most: float | None = None, least: float = 0) -> None:
        ratio = value / base
        holds = least <= ratio and (most is None or ratio <= most)
        target = f"at most {most}" if most is not None else f"at least {least}" if least else ""
        parts = f"{value:.4g} / {base:.4g} = " if base != 1 else ""
        verdict = "" if not target else "ok" if holds else "MISSED"
        print(f"{verdict:<7}{what:<69} {parts + format(ratio, '.4g'):<34}{target}", flush=True)
        self.misses += not holds

    def step(self) -> None:
        for threads in sorted({1, len(os.sched_getaffinity(0))}):
            self.cpu_step("tiny", threads, steps=20, warmup=3)
            self.cpu_step("small", threads, steps=1, warmup=1)

    def cpu_step(self, size: str, threads: int, steps: int, warmup: int) -> None:
        work = ["--batch", 4, "--threads", threads, "--steps", steps, "--warmup", warmup]
        ours, theirs = self.in_turn(
            lambda: self.ours("step", f"fact_{size}", "--set", "device=cpu", *work),
            lambda: pytorch("--config", size, *work),
        )
        what = f"fact_{size}, --threads {threads}"
        self.row(f"{what}: seconds / PyTorch's", ours["seconds_per_step"], theirs["seconds_per_step"], most=0.7)
        self.row(f"{what}: MiB / PyTorch's", ours["peak_memory_mib"], theirs["peak_memory_mib"], most=1)

    def gpu(self) -> None:
        def seconds(batch: int, micro: int, *settings: str) -> float:
            sets = [f"--set={setting}" for setting in ("device=cuda", f"batch.micro={micro}", *settings)]
            return float(self.ours("step", "fact_base", "--batch", batch, *sets)["seconds_per_step"])

        ours = seconds(4, 4)
        self.row("fact_base, 128 samples: seconds", seconds(128, 32), most=0.55)
        eager = pytorch("--config", "base", "--device", "cuda")["seconds_per_step"]
        self.row("fact_base, 4 samples: seconds / eager PyTorch's", ours, eager, most=0.7)
        compiled = pytorch("--config", "base", "--device", "cuda", "--compile")["seconds_per_step"]
        self.row("fact_base, 4 samples: seconds / compiled PyTorch's", ours, compiled, most=0.7)
        self.row("fact_base, 128 samples, memory_steps = 1: seconds", seconds(128, 32, "model.memory_steps=1"))
        self.row("fact_base, 128 samples, TF32: seconds", seconds(128, 32, "cuda.tf32=true"))

    def baselines(self) -> None:
        recording, data = self.real_robot()
        for family in BASELINES:
            for threads in sorted({1, len(os.sched_getaffinity(0))}):
                self.baseline_step(family, "cpu", "--threads", threads, "--steps", 3, "--warmup", 1)
            work = ["--batch", 8, "--steps", 40]
            ours, theirs = self.in_turn(
                partial(self.ours, "loader", "--for", family, "--data", data, "--batch", 8),
                partial(lerobot, "loader", family, "--data", recording, *work),
            )
            rate = "samples_per_cpu_second"
            self.row(f"{family}: loader's samples a CPU second / LeRobot's", ours[rate], theirs[rate], least=5)

    def gpu_baselines(self) -> None:
        for family in BASELINES:
            self.baseline_step(family, "cuda", "--steps", 20, "--warmup", 5)

    def baseline_step(self, family: str, device: str, *work: object) -> None:
        recording, data = self.real_robot()
        step = partial(self.ours, "step", family, f"--set=device={device}", "--data", data, "--batch", 8, *work)
        ours, in_parts, theirs = self.in_turn(
            step,
            partial(step, "--set=batch.micro=2"),
            partial(lerobot, "step", family, "--device", device, "--data", recording, "--batch", 8, *work),
        )
        what = f"{family}, {'--threads ' + str(work[1]) if device == 'cpu' else device}"
        most = 0.8 if device == "cpu" else 0.7
        self.row(f"{what}: seconds / LeRobot's", ours["seconds_per_step"], theirs["seconds_per_step"], most=most)
        self.row(f"{what}: MiB / LeRobot's", ours["peak_memory_mib"], theirs["peak_memory_mib"], most=1)
        for key, unit in (("seconds_per_step", "seconds"), ("peak_memory_mib", "MiB")):
            self.row(f"{what}, the preset's micro-batches of 2: {unit} / LeRobot's", in_parts[key], theirs[key])

    def real_robot(self) -> tuple[Path, Path]:
        """The humanoid's episodes that have their video, as LeRobot reads them, and imported from there."""
        recording, data = Path("g1-lerobot"), Path("g1-imported")
        if not data.exists():
            source = Path(os.environ["LOCKSTEP_REAL_DATA"]) / "g1_inspire_v21"
            prepare = [
                sys.executable,
                str(HERE / "peers/lerobot_side.py"),
                "prepare",
                str(source),
                f"--data={recording}",
            ]
            for command in (
                prepare,
                [str(self.lockstep), "data", "import", str(recording), f"--out={data}", "--holdout=0"],
            ):
                subprocess.run(command, env=os.environ | OFFLINE, stdout=subprocess.DEVNULL, check=True)
        return recording, data

    def latency(self) -> None:
        for threads in sorted({1, len(os.sched_getaffinity(0))}):
            for size, chunks in (("tiny", 30), ("small", 3), ("base", 2)):
                self.online(size, "cpu", "--threads", threads, "--chunks", chunks)

    def gpu_latency(self) -> None:
        for size in ("small", "base"):
            self.online(size, "cuda")

    def online(self, size: str, device: str, *work: object) -> None:
        """On a CPU the target is PyTorch's time, and on a GPU what the method needs."""
        sides = [
            lambda: self.ours("policy", f"fact_{size}", f"--set=device={device}", *work),
            lambda: figures(sys.executable, REFERENCE / "latency.py", "--config", size, "--device", device, *work),
        ]
        ours, theirs = self.in_turn(*sides)
        for part, needed in (("chunk", 0.8), ("refinement", 0.2)):
            what, key = f"fact_{size} {' '.join(map(str, work[:2])) or device}: {part}", f"{part}_seconds"
            self.row(f"{what}, seconds / PyTorch's", ours[key], theirs[key], most=1 if device == "cpu" else None)
            if device == "cuda":
                self.row(f"{what}, seconds", ours[key], most=needed)

    def serving(self) -> None:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            for line in (
                "data synth --out data",
                "train fact_tiny --data data --run run --steps 2",
                "export run --out to",
            ):
                subprocess.run([self.lockstep, *line.split()], cwd=folder, stdout=subprocess.DEVNULL, check=True)
            robots = HERE / "peers/robots.py"
            memory = figures(os.environ["TESTBED_ROBOT_PYTHON"], robots, self.lockstep, f"{folder}/to", 10_000)
        what = "server: MiB in the last of 10,000 requests / in the first 1,000"
        self.row(what, memory["last_mib"], memory["first_mib"], most=1.1)

    def checkpoint(self) -> None:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            ours = self.ours("step", "fact_base", "--batch", 1, "--steps", 1, "--warmup", 1, "--save", folder)
            theirs = peer("torch_save.py", folder)
        # On a CPU, an update that comes before the upload has got to a bucket must copy that first.
        copying = max(0, ours["optimizer_beside_upload_seconds"] - ours["optimizer_seconds"])
        paused = ours["save_call_seconds"] + copying
        self.row("fact_base: seconds paused by a checkpoint / torch.save's", paused, theirs["seconds"], most=0.2)

    def snapshots(self) -> None:
        for preset, count in (("fact_tiny", 10 * self.rounds), ("fact_small", self.rounds)):
            cost = snapshots.cost(self.lockstep, preset, count)
            what = f"{preset}: a snapshot's seconds / those of the steps between two"
            self.row(what, cost["seconds"], cost["seconds_between"], most=0.02, least=-1)
            self.row(f"{preset}: steps between two snapshots", cost["steps_between"])

    def collective(self) -> None:
        for ranks in (2, 8):
            sides = partial(self.ours, "collective", "--ranks", ranks), partial(peer, "gloo.py", ranks, 100)
            ours, theirs = self.in_turn(*sides)
            self.row(
                f"100 MB summed over {ranks} ranks: seconds / Gloo's", ours["seconds"], theirs["seconds"], most=0.9
            )

    def loader(self) -> None:
        small, large = (self.dataset(episodes) for episodes in (40, 400))
        ours, theirs = self.in_turn(
            lambda: self.ours("loader", "--data", small), lambda: peer("arrow_loader.py", small)
        )
        rate = ours["samples_per_cpu_second"]
        self.row("loader: samples a CPU second", rate, least=2000)
        self.row("loader: that / pyarrow's", rate, theirs["samples_per_cpu_second"], least=3)

        for ranks in (1, 32):
            epoch = self.ours("loader", "--data", large, "--ranks", ranks)
            what = f"loader, --ranks {ranks}: bytes in an epoch / all but the images'"
            self.row(what, epoch["bytes_read"], epoch["dataset_bytes"] - epoch["image_bytes"], most=1.2)

        # One rank of 32, for as many steps as an epoch of the smaller dataset has.
        rank = ["loader", "--batch", 4, "--steps", ours["steps"] * 32]
        on_small, on_large, resumed = self.in_turn(
            lambda: self.ours(*rank, "--data", small),
            lambda: self.ours(*rank, "--data", large),
            lambda: self.ours(*rank, "--data", large, "--first-step", 90_000),
        )
        memory, first = "peak_memory_mib", "first_batch_seconds"
        self.row("loader: MiB on ten times the data / MiB", on_large[memory], on_small[memory], most=1.2)
        self.row("loader: first batch at step 90,000 / at step 1", resumed[first], on_large[first], most=1.2)

        with slow_proxy.delaying(os.environ["AWS_ENDPOINT_URL"], 0.1) as endpoint:
            # The paces of the targets for a GPU: the whole batch on one, or 4 samples on each.
            for batch, milliseconds, steps in ((128, 550, 150), (4, 20, 1500)):
                work = ["--batch", batch, "--step-milliseconds", milliseconds, "--steps", steps]
                slow = self.ours("loader", "--data", large, *work, AWS_ENDPOINT_URL=endpoint)
                what = f"100 ms a request, {batch} samples in {milliseconds} ms: share spent waiting"
                self.row(what, slow["waiting_share"], most=0.01)

    def imports(self) -> None:
        real = Path(os.environ["LOCKSTEP_REAL_DATA"])

        def beside_ffmpeg(source: Path, flags: list[str]) -> Figures:
            peers = [partial(importing.ffmpeg, source, at_once) for at_once in (1, importing.cores())]
            ours, *theirs = self.in_turn(partial(importing.ours, self.lockstep, source, flags), *peers)
            for how, side in zip(("in turn", "one a core"), theirs):
                self.row(f"import {source.name}: seconds / ffmpeg's, {how}", ours["seconds"], side["seconds"], most=1.5)
            return ours

        for name, flags in importing.REAL.items():
            beside_ffmpeg(real / name, flags)
        for version in ("v2.1", "v3.0"):
            few, many = (beside_ffmpeg(importing.repeated(real / "cr5_v21", n, version), []) for n in (10, 100))
            for key, unit, most in (("seconds", "seconds", 11), ("peak_memory_mib", "MiB", 1.3)):
                self.row(
                    f"import {version}: {unit} for ten times the episodes / {unit}", many[key], few[key], most=most
                )

    def arrays(self) -> None:
        for suffix in (".hdf5", ".zarr", ".zarr.zip"):
            sources = (importing.of_arrays(suffix, episodes) for episodes in (10, 100))
            few, many = (importing.ours(self.lockstep, source, ["--fps=20", "--task=Wave."]) for source in sources)
            key = "peak_memory_mib"
            self.row(f"import {suffix}: MiB for ten times the episodes / MiB", many[key], few[key], most=1.3)

    def nodes(self) -> None:
        source = Path(os.environ["LOCKSTEP_REAL_DATA"]) / "robomme/lerobot"
        sides = [partial(importing.of_nodes, self.lockstep, source, flags) for flags in (["--encoder=dinov2_126"], [])]
        half, full = (side["cpu_seconds"] for side in self.in_turn(*sides))
        self.row("import for the planner: CPU seconds with dinov2_126 / by default", half, full, most=0.333)

    def logging(self) -> None:
        data = self.dataset(4, held_out=1)
        for name, settings in (("4 samples", ["batch.global=4"]), ("smallest", watching.SMALLEST)):
            cost = watching.logged_minute(self.lockstep, data, f"{data}-{len(settings)}", settings)
            what = f"logging, {name}, {1000 * cost['step_seconds']:.1f} ms a step"
            most = 0.01 if name != "smallest" else None
            self.row(f"{what}: share between steps", cost["share_between_steps"], most=most)
            self.row(f"{what}: supervisor's share of a core", cost["supervisor_share"], most=most)
            self.row(f"{what}: writes a minute", cost["writes_a_minute"], most=60)
        report = watching.long_report(self.lockstep, data, 100_000)
        self.row("report of 100,000 steps: seconds to make", report["making_seconds"])
        self.row(f"report of 100,000 steps, {report['mb']:.1f} MB: seconds to open", report["opening_seconds"], most=2)

    def dataset(self, episodes: int, held_out: int = 0) -> str:
        url = f"s3://{os.environ['TESTBED_S3_BUCKET']}/synth-{episodes}"
        command = [str(self.lockstep), "data", "synth", "--out", url, f"--episodes={episodes}", f"--holdout={held_out}"]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        return url


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["step", "loader", "checkpoint", "collective", "imports", "logging", "latency", "serving", "baselines"]
    parts += ["snapshots", "arrays", "nodes", "gpu", "gpu_latency", "gpu_baselines"]
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--lockstep", type=Path, required=True, help="the binary")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    comparison = Comparison(arguments.lockstep, arguments.rounds)
    for part in arguments.parts:
        getattr(comparison, part)()
    return int(comparison.misses > 0)


if __name__ == "__main__":
    sys.exit(main())
