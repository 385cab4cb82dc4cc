"""Writes a recording with the real `lerobot` package. Each picture shows its own number as a row of stripes.

usage: write_lerobot.py FOLDER libsvtav1|h264|hevc|png EPISODES
"""

import sys

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from numpy.typing import NDArray

HEIGHT, WIDTH, BITS = 80, 160, 10
CAMERAS = ["observation.images.front", "observation.images.left_wrist"]
TASKS = ["Open the drawer.", "Close the drawer.", "Wipe the table."]


def picture(number: int, camera: int) -> NDArray[np.uint8]:
    stripes = np.array([60 + 130 * (number >> bit & 1) for bit in range(BITS)], np.uint8).repeat(WIDTH // BITS)
    pixels = np.tile(stripes[:, None], (HEIGHT, 1, 3))
    pixels[:, :, camera] += 40
    # The second camera's files fill sooner, so the two roll over at different episodes.
    pixels[: 4 * camera] = np.random.default_rng(number).integers(80, 120, (4 * camera, WIDTH, 1))
    return pixels


def main(folder: str, codec: str, episodes: int) -> None:
    joints = {"dtype": "float32", "shape": (3,), "names": ["shoulder", "elbow", "gripper"]}
    kind = "image" if codec == "png" else "video"
    camera = {"dtype": kind, "shape": (HEIGHT, WIDTH, 3), "names": ["height", "width", "channels"]}
    features = {"observation.state": joints, "action": joints} | {name: dict(camera) for name in CAMERAS}
    video = {"use_videos": False} if codec == "png" else {"vcodec": codec}
    dataset = LeRobotDataset.create("local/stripes", 30, features, root=folder, robot_type="arm", **video)
    dataset.meta.update_chunk_settings(chunks_size=2, data_files_size_in_mb=0.008, video_files_size_in_mb=0.025)
    number = 0
    for episode in range(episodes):
        for row in range(25 + 7 * episode % 11):
            state = np.array([np.sin(0.1 * number), episode, row % 2], np.float32)
            frame = {"observation.state": state, "action": state + 0.25, "task": TASKS[(episode + row // 20) % 3]}
            dataset.add_frame(frame | {name: picture(number, at) for at, name in enumerate(CAMERAS)})
            number += 1
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
