"""arrow_loader.py s3://BUCKET/DATASET: time one epoch of an EEF62 dataset with touch, through pyarrow and NumPy.

It makes the samples that lockstep's loader makes, reading each row group once and transforming it as a whole.
"""

import json
import os
import random
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq

BLOCKS, HORIZON, WIDTH, BATCH, WINDOW = 4, 16, 64, 128, 8
Array = Any


def unit(vectors: Array) -> Array:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-4)


def axes(arms: Array) -> Array:
    x = unit(arms[..., 3:6])
    y = unit(arms[..., 6:9] - (arms[..., 6:9] * x).sum(-1, keepdims=True) * x)
    return np.stack([x, y, np.cross(x, y)], -2)


def relative(state: Array, rows: Array) -> Array:
    """`rows` [blocks, n, 62] as seen from `state` [blocks, 62]."""
    base, arms = state.reshape(-1, 1, 2, 31), rows.reshape(len(rows), -1, 2, 31).copy()
    vectors = np.concatenate([(arms[..., :3] - base[..., :3])[..., None, :], axes(arms)[..., :2, :]], -2)
    arms[..., :9] = (vectors @ axes(base).swapaxes(-1, -2)).reshape(*arms.shape[:3], 9)
    return arms.reshape(rows.shape)


def normalised(values: Array, quantiles: Array) -> Array:
    low, high = quantiles
    return np.clip(2 * (values - low) / (high - low + 1e-8) - 1, -1, 1) * (high - low >= 1e-6)


def samples(table: pa.Table, count: int, quantiles: dict[str, Array]) -> list[list[Array]]:
    """Views of the group's blocks."""

    def column(name: str, width: int) -> Array:
        return table[name].combine_chunks().flatten().to_numpy().reshape(len(table), -1, width)

    state = column("state", 62)[:, 0]
    target = relative(state, np.concatenate([column("action", 62), column("future_state", 62)], 1))
    latent = np.frombuffer(table["latent"].combine_chunks().buffers()[2], np.float16).reshape(len(table), -1)
    parts = [
        np.pad(latent, [(0, BLOCKS - 1), (0, 0)]).astype(np.float32),
        np.pad(normalised(state, quantiles["state"]), [(0, BLOCKS - 1), (0, WIDTH - 62)]),
        np.pad(normalised(target, quantiles["action"]), [(0, BLOCKS - 1), (0, 0), (0, WIDTH - 62)]),
        np.pad(normalised(column("touch", 60), quantiles["touch"]), [(0, BLOCKS - 1), (0, 0), (0, 0)]),
    ]
    return [[part[first : first + BLOCKS] for part in parts] for first in range(count)]


def batches(store: pyarrow.fs.FileSystem, root: str, dataset: dict[str, Any]) -> Iterator[list[Array]]:
    known = {name: values for name, values in dataset["statistics"].items() if values}
    quantiles = {name: np.array([values["q01"], values["q99"]], np.float32) for name, values in known.items()}
    groups = []
    for shard in dataset["shards"]:
        file = pq.ParquetFile(store.open_input_file(f"{root}/{shard['file']['key']}"), pre_buffer=True)
        groups += [(file, index, group["samples"]) for index, group in enumerate(shard["groups"])]
    random.shuffle(groups)
    ready: list[list[Array]] = []
    for first in range(0, len(groups), WINDOW):
        for file, index, count in groups[first : first + WINDOW]:
            ready += samples(file.read_row_group(index, use_threads=False), count, quantiles)
        random.shuffle(ready)
        while len(ready) >= BATCH:
            yield [np.stack(part) for part in zip(*ready[:BATCH])]
            del ready[:BATCH]


if __name__ == "__main__":
    s3 = pyarrow.fs.S3FileSystem(
        endpoint_override=os.environ["AWS_ENDPOINT_URL"],
        access_key=os.environ["AWS_ACCESS_KEY_ID"],
        secret_key=os.environ["AWS_SECRET_ACCESS_KEY"],
        region="us-east-1",
    )
    folder = sys.argv[1].removeprefix("s3://")
    manifest = json.loads(s3.open_input_file(f"{folder}/manifests/00000001.json").read())
    began = time.process_time()
    total = sum(len(batch[0]) for batch in batches(s3, folder, manifest["dataset"]))
    print(json.dumps({"samples": total, "samples_per_cpu_second": total / (time.process_time() - began)}))
