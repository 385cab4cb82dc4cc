"""Measures `lockstep data import`: beside ffmpeg's bare decoding on real recordings and their copies, and on arrays."""

import json
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

DROID = ["--state-columns=observation.state.cartesian_position", "--action-columns=action.gripper_position"]
# Each with the flags that it needs.
REAL = {"cr5_v21": [], "g1_inspire_v21": ["--skip-bad"], "droid_v30": [*DROID, "--cameras=exterior_image_2_left"]}
EPISODES_IN_FILE = 25


def ours(lockstep: Path, source: Path, flags: list[str]) -> dict[str, float]:
    """The memory is lockstep's own, since that of each ffmpeg is level and would hide any growth."""
    shutil.rmtree("imported", ignore_errors=True)
    command, peak, start = [str(lockstep), "data", "import", str(source), "--out=imported", *flags], 0, time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            peak = max([peak] + [int(line.split()[1]) for line in lines if line.startswith("VmHWM")])
            time.sleep(0.01)
    assert process.returncode == 0, command
    return {"seconds": time.monotonic() - start, "peak_memory_mib": peak / 1024}


def of_nodes(lockstep: Path, source: Path, flags: list[str]) -> dict[str, float]:
    """The CPU time, with ffmpeg's, that one thread takes for RoboMME's episode 6, of 556 frames."""
    shutil.rmtree("imported", ignore_errors=True)
    command = [str(lockstep), "data", "import", str(source), "--out=imported", "--for=planner16", "--episodes=6"]
    before, environment = os.times(), os.environ | {"RAYON_NUM_THREADS": "1"}
    subprocess.run([*command, "--holdout=0", *flags], env=environment, stdout=subprocess.DEVNULL, check=True)
    after = os.times()
    return {"cpu_seconds": after.children_user + after.children_system - before.children_user - before.children_system}


def ffmpeg(source: Path, at_once: int) -> dict[str, float]:
    def decode(video: Path) -> None:
        subprocess.run(["ffmpeg", "-nostdin", "-v", "error", "-i", video, "-f", "null", "-"], check=True)

    start = time.monotonic()
    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(decode, sorted(source.glob("videos/**/*.mp4"))))
    return {"seconds": time.monotonic() - start}


def cores() -> int:
    return len(os.sched_getaffinity(0))


def of_arrays(suffix: str, episodes: int, rows: int = 100) -> Path:
    """One file of robomimic, or a replay buffer as a folder or a zip, with a camera of 96 × 96."""
    import h5py
    import zarr

    path = Path(f"arrays-{episodes}{suffix}").absolute()
    row, y, x, colour = np.ogrid[:rows, :96, :96, :3]
    images = (2 * row + (colour + 1) * x + y).astype(np.uint8)
    states = np.random.default_rng(0).normal(size=(episodes, rows, 7)).cumsum(axis=1)
    if suffix == ".hdf5":
        with h5py.File(path, "w") as file:
            for episode, state in enumerate(states):
                demo = file.create_group(f"data/demo_{episode}")
                demo["obs/robot0_eef_pos"], demo["obs/agentview_image"], demo["actions"] = state, images, state
        return path

    store = zarr.storage.ZipStore(path, mode="w") if suffix.endswith(".zip") else zarr.storage.LocalStore(path)
    root = zarr.open_group(store, mode="w")
    root.create_array("meta/episode_ends", data=rows * np.arange(1, episodes + 1))
    for name in ("state", "action"):
        root.create_array(f"data/{name}", data=states.reshape(-1, 7), chunks=(rows, 7))
    camera = root.create_array("data/img", shape=(episodes * rows, 96, 96, 3), chunks=images.shape, dtype="uint8")
    for episode in range(episodes):
        camera[episode * rows : (episode + 1) * rows] = images
    store.close()
    return path


def repeated(cr5: Path, episodes: int, version: str) -> Path:
    """A recording that goes round and round cr5's five episodes."""
    root, camera = Path(f"cr5-{version}-{episodes}").absolute(), "observation.images.top"
    shutil.rmtree(root, ignore_errors=True)

    def new(key: str) -> Path:
        (root / key).parent.mkdir(parents=True, exist_ok=True)
        return root / key

    def table(episode: int) -> pa.Table:
        rows = pq.read_table(cr5 / f"data/chunk-000/episode_{episode % 5:06d}.parquet").drop_columns("episode_index")
        return rows.append_column("episode_index", pa.array([episode] * len(rows)))

    def video(episode: int) -> Path:
        return cr5 / f"videos/chunk-000/{camera}/episode_{episode % 5:06d}.mp4"

    info = json.loads((cr5 / "meta/info.json").read_text())
    new("meta/info.json").write_text(
        json.dumps({"codebase_version": version} | {k: info[k] for k in ("fps", "features")})
    )
    if version != "v3.0":
        new("meta/episodes.jsonl").write_text("".join(f'{{"episode_index": {e}}}\n' for e in range(episodes)))
        for episode in range(episodes):
            pq.write_table(table(episode), new(f"data/chunk-000/episode_{episode:06d}.parquet"))
            new(f"videos/chunk-000/{camera}/episode_{episode:06d}.mp4").symlink_to(video(episode))
        return root

    listed = []
    for file, first in enumerate(range(0, episodes, EPISODES_IN_FILE)):
        own = range(first, min(episodes, first + EPISODES_IN_FILE))
        tables, name = [table(episode) for episode in own], f"chunk-000/file-{file:03d}"
        pq.write_table(pa.concat_tables(tables), new(f"data/{name}.parquet"))
        new("list").write_text("".join(f"file '{video(episode)}'\n" for episode in own))
        joining = ["ffmpeg", "-nostdin", "-v", "error", "-f", "concat", "-safe", "0", "-i", str(root / "list")]
        subprocess.run([*joining, "-c", "copy", new(f"videos/{camera}/{name}.mp4")], check=True)
        for at, episode in enumerate(own):
            places = {
                f"{kind}/{part}": number
                for kind in ("data", f"videos/{camera}")
                for part, number in (("chunk_index", 0), ("file_index", file))
            }
            start = sum(map(len, tables[:at])) / info["fps"]
            listed.append({"episode_index": episode, f"videos/{camera}/from_timestamp": start} | places)
    pq.write_table(pa.Table.from_pylist(listed), new("meta/episodes/chunk-000/file-000.parquet"))
    return root
