"""Imports recordings, compares every step with what pyarrow and ffmpeg read by themselves, and trains on the result.

usage: compare_import.py LOCKSTEP [RECORDING... | --real FOLDER]

Without recordings it takes those in `lerobot/` beside it. FOLDER has the real robots' recordings.
"""

import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Json = dict[str, Any]

CORNERS = {"head": (0, 0), "right_wrist": (0, 40), "left_wrist": (20, 0)}
QUICK = Path(__file__).parents[1] / "cli" / "quick.toml"


@dataclass
class Episode:
    table: Any
    # For each camera, a video and the second at which the episode starts in it.
    clips: dict[str, tuple[Path, float]]


def episodes(root: Path, cameras: list[str]) -> Iterator[tuple[int, Episode]]:
    """Goes by LeRobot's standard layout, and by what droid's sample lacks of it."""
    listed = {
        row["episode_index"]: row
        for path in root.glob("meta/episodes/*/*.parquet")
        for row in pq.read_table(path).to_pylist()
    }
    for path in sorted(root.glob("data/*/*.parquet")):
        table = pq.read_table(path)
        for index in pc.unique(table["episode_index"]).to_pylist():
            clips = {}
            for camera in cameras:
                if listed:
                    chunk, file, start = (
                        listed[index].get(f"videos/{camera}/{name}", 0)
                        for name in ("chunk_index", "file_index", "from_timestamp")
                    )
                    clips[camera] = (root / f"videos/{camera}/chunk-{chunk:03d}/file-{file:03d}.mp4", start)
                else:
                    clips[camera] = (root / f"videos/chunk-000/{camera}/episode_{index:06d}.mp4", 0)
            yield index, Episode(table.filter(pc.equal(table["episode_index"], index)), clips)


def decode(source: str, shape: tuple[int, ...], data: bytes | None = None) -> Floats:
    """Every frame from the start, at full size, and then averaged here to 20 x 40."""
    command = ["ffmpeg", "-v", "error", "-i", source, "-fps_mode", "passthrough", "-f", "rawvideo", "-pix_fmt", "rgb24"]
    pixels = subprocess.run([*command, "-"], input=data, capture_output=True, check=True).stdout
    frames = np.frombuffer(pixels, np.uint8).reshape(-1, 20, shape[0] // 20, 40, shape[1] // 40, 3)
    return frames.sum(axis=2, dtype=np.uint32).sum(axis=3) / (shape[0] * shape[1] / 800)


decode_file = lru_cache(4)(decode)


def rows_of_steps(times: Floats, fps: float, rate: float) -> NDArray[np.int64]:
    """At the recording's rate each row is a frame, and lasts through a gap. At another, a frame has the latest row."""
    elapsed, even = times - times[0], np.arange(len(times)) / fps
    if np.abs(elapsed - even).max() < 1e-4:
        elapsed = even
    if rate != fps:
        moments = np.arange(np.ceil((elapsed[-1] + 1 / fps) * rate - 1e-6)) / rate
        return np.searchsorted(elapsed, moments + 1e-9, side="right") - 1
    rows: list[int] = []
    for row, (now, then) in enumerate(pairwise(elapsed * rate)):
        rows += [row] * (max(1, min(round(then - now), round(then) - len(rows))) if then - now > 1.9 else 1)
    return np.array([*rows, len(times) - 1])


def side_by_side(table: Any, names: list[str]) -> Floats:
    return np.hstack([np.array(table[name].to_pylist(), np.float32).reshape(len(table), -1) for name in names])


def compare_frames(views: Floats, frames: Floats, wanted: NDArray[np.int64]) -> int:
    """Each view must be near its frame, and nearer than to a neighbour that differs. Counts those neighbours."""

    def distance(a: Floats, b: Floats) -> Floats:
        # ffmpeg's default conversion is a level or so darker than its exact one, which this ignores.
        return (a - b).std(axis=(1, 2)).mean(axis=1)

    assert np.abs(views - frames[wanted]).mean(axis=(1, 2, 3)).max() < 3
    told_apart = 0
    for shift in (-1, 1):
        others = frames[np.clip(wanted + shift, 0, len(frames) - 1)]
        differ = distance(frames[wanted], others) > 0.5
        assert (distance(views, frames[wanted]) < distance(views, others))[differ].all()
        told_apart += int(differ.sum())
    return told_apart


def compare(root: Path, dataset: Path, flags: list[str]) -> str:
    info: Json = json.loads((root / "meta/info.json").read_text())
    manifest: Json = json.loads((dataset / "manifests/00000001.json").read_text())["dataset"]
    given = dict(pairwise(flags))
    state = given.get("--state-columns", "observation.state").split(",")
    action = given.get("--action-columns", "action").split(",")
    cameras = {camera["name"]: CORNERS[camera["view"]] for camera in manifest["robot"]["cameras"] if "view" in camera}
    shards = {shard["episode"]: shard for shard in manifest["shards"]}
    skipped = {skip["episode"] for skip in manifest["skipped"]}
    rate = float(given.get("--rate") or info["fps"])
    assert rate == manifest["robot"].get("rate_hz", 20)
    steps = told_apart = 0
    for index, episode in episodes(root, list(cameras)):
        if index in skipped:
            continue
        shard = pq.read_table(dataset / shards.pop(index)["file"]["key"])
        shard = shard.take(np.unique(shard["frame"].to_numpy(), return_index=True)[1])
        rows = rows_of_steps(episode.table["timestamp"].to_numpy().astype(np.float64), info["fps"], rate)
        chunks = rows[np.minimum(np.arange(len(rows))[:, None] + np.arange(16), len(rows) - 1)]
        assert np.array_equal(side_by_side(shard, ["state"]), side_by_side(episode.table, state)[rows])
        actions = side_by_side(episode.table, action)[chunks].reshape(len(rows), -1)
        assert np.array_equal(side_by_side(shard, ["action"]), actions)

        latents = np.frombuffer(b"".join(shard["latent"].to_pylist()), "<f2").reshape(-1, 3, 4, 4, 10, 20)
        assert len(latents) == (len(rows) if cameras else 0)
        for camera, (top, left) in cameras.items():
            tiles = (latents.astype(np.float64).transpose(0, 4, 2, 5, 3, 1).reshape(-1, 40, 80, 3) + 1) * 127.5
            shape, (video, start) = tuple(info["features"][camera]["shape"]), episode.clips[camera]
            if info["features"][camera]["dtype"] == "image":
                frames = decode("-", shape, b"".join(cell["bytes"] for cell in episode.table[camera].to_pylist()))
            else:
                frames = decode_file(str(video), shape)
            views = tiles[:, top : top + 20, left : left + 40]
            told_apart += compare_frames(views, frames, round(start * info["fps"]) + rows)
        steps += len(rows)
    assert not shards and (told_apart > steps // 4 or not cameras)
    return f"{steps} steps agree, and {told_apart} neighbouring frames would not have"


def check(lockstep: str, root: Path, flags: list[str] | None, episodes: int | None = None) -> None:
    """Without flags, takes those that the first attempt's message suggests."""
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data")
        command = [lockstep, "data", "import", str(root), "--out", str(data)]
        if flags is None:
            attempt = subprocess.run(command, capture_output=True, text=True, check=False)
            assert attempt.returncode == 2, attempt
            flags = shlex.split(attempt.stderr.splitlines()[-1])
        run(*command, *flags)
        assert episodes in (None, json.loads(run(lockstep, "data", "inspect", str(data), "--json"))["episodes"])
        outcome = compare(root, data, flags)
        run(lockstep, "train", str(QUICK), "--data", str(data), "--run", f"{folder}/run", "--steps", "4")
        metrics = [json.loads(line) for line in run(lockstep, "metrics", f"{folder}/run").splitlines()]
        assert len(metrics) == 4 and all(0 < step["train/loss"] < 10 for step in metrics)
    print(f"{shlex.join([root.name, *flags])}: {outcome}")


def run(*command: str) -> str:
    outcome = subprocess.run(command, capture_output=True, text=True, check=False)
    assert outcome.returncode == 0, outcome.stderr
    return outcome.stdout


def main(lockstep: str, recordings: list[str]) -> None:
    for root in [Path(root) for root in recordings] or sorted(Path(__file__).with_name("lerobot").iterdir()):
        check(lockstep, root, [])


def check_real_robots(lockstep: str, real: Path) -> None:
    check(lockstep, real / "cr5_v21", [], 5)
    check(lockstep, real / "g1_inspire_v21", ["--skip-bad"], 8)
    check(lockstep, real / "g1_inspire_v21", ["--cameras", "none", "--rate", "20"], 100)
    check(lockstep, real / "droid_v30", None, 1)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [binary, "--real", folder]:
            check_real_robots(binary, Path(folder))
        case [binary, *folders]:
            main(binary, folders)
        case _:
            sys.exit(__doc__)
