"""Writes the folder `robomme`: two toy episodes in each of RoboMME's layouts, and precomputed features for them.

It needs h5py, NumPy, Pillow, pyarrow and safetensors.
"""

import io
import json
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from safetensors.numpy import save_file

ROOT = Path(__file__).parent / "robomme"
FRAMES, DEMO = 11, 4
GOALS = ["pick up the red cube two times", "pick up the red cube once"]


def step(episode: int, frame: int) -> dict[str, Any]:
    front = np.full((256, 256, 3), (170, 120, 70), np.uint8)
    front[100:112, 60 + 2 * frame + episode : 72 + 2 * frame + episode] = (220, 20, 20)
    simple, grounded = "static", "static"
    if frame >= DEMO:
        simple, grounded = (f"Pick up the red cube{at} for the second time" for at in ("", " at <106, 74>"))
    if frame == FRAMES - 1:
        simple = grounded = "All tasks completed"
    state = np.arange(8, dtype=np.float32) / 8 + frame / 16
    wrist = np.full((256, 256, 3), 20 * frame, np.uint8)
    return {"front": front, "wrist": wrist, "state": state, "action": state + 0.25, "simple": simple, "grounded": grounded}


def write_hdf5() -> None:
    with h5py.File(ROOT / "record_dataset_Toy.h5", "w") as file:
        for episode, goal in enumerate(GOALS):
            file[f"episode_{episode}/setup/task_goal"] = np.array([goal, "other words"], h5py.string_dtype())
            for frame in range(FRAMES):
                group, row = file.create_group(f"episode_{episode}/timestep_{frame}"), step(episode, frame)
                for camera in ("front", "wrist"):
                    group.create_dataset(f"obs/{camera}_rgb", data=row[camera], chunks=(256, 256, 3), compression=9)
                group["obs/joint_state"], group["obs/gripper_state"] = row["state"][:7], row["state"][[7, 0]]
                group["action/joint_action"] = row["action"].astype(np.float64)
                group["info/simple_subgoal"], group["info/grounded_subgoal"] = row["simple"], row["grounded"]
                group["info/is_video_demo"], group["info/is_subgoal_boundary"] = frame < DEMO, False


def png(picture: Any) -> dict[str, Any]:
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "PNG")
    return {"bytes": file.getvalue(), "path": None}


def write_lerobot() -> None:
    data, meta = ROOT / "lerobot/data/chunk-000", ROOT / "lerobot/meta"
    for folder in (data, meta):
        folder.mkdir(parents=True, exist_ok=True)
    for episode in range(len(GOALS)):
        rows = [step(episode, frame) for frame in range(FRAMES)]
        columns = {
            "image": [png(row["front"]) for row in rows],
            "wrist_image": [png(row["wrist"]) for row in rows],
            "state": [row["state"] for row in rows],
            "actions": [row["action"] for row in rows],
            "exec_start_idx": [[DEMO]] * FRAMES,
            "simple_subgoal": [row["simple"] for row in rows],
            "grounded_subgoal": [row["grounded"] for row in rows],
            "timestamp": np.arange(FRAMES, dtype=np.float32) / 10,
            "episode_index": [episode] * FRAMES,
            "task_index": [episode] * FRAMES,
        }
        pq.write_table(pa.table(columns), data / f"episode_{episode:06}.parquet")
    features = {name: {"dtype": "image", "shape": [256, 256, 3]} for name in ("image", "wrist_image")}
    features |= {name: {"dtype": "float32", "shape": [8]} for name in ("state", "actions")}
    (meta / "info.json").write_text(json.dumps({"codebase_version": "v2.1", "fps": 10, "features": features}) + "\n")
    for name, index, key in (("tasks", "task_index", "task"), ("episodes", "episode_index", "tasks")):
        lines = (json.dumps({index: at, key: goal}) + "\n" for at, goal in enumerate(GOALS))
        (meta / f"{name}.jsonl").write_text("".join(lines))


def write_features() -> None:
    (ROOT / "features").mkdir(exist_ok=True)
    node = np.arange(3, dtype=np.float32).reshape(3, 1, 1)
    for episode in range(len(GOALS)):
        tensors = {
            "front": (node + np.zeros((81, 2))).astype(np.float16),
            "wrist": (-node + np.zeros((81, 2))).astype(np.float16),
            "text": np.full((2, 3), episode + 1, np.float16),
            "tracks": (node + np.full((192, 2), (106, 70))).astype(np.float32),
            "visible": np.ones((3, 192), np.uint8),
        }
        makers = {"vision": "eagle", "tracker": "cotracker", "text": "eagle", "stride": "4"}
        save_file(tensors, ROOT / f"features/episode_{episode:06}.safetensors", makers)


if __name__ == "__main__":
    ROOT.mkdir(exist_ok=True)
    write_hdf5()
    write_lerobot()
    write_features()
