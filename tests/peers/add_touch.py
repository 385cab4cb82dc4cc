"""Give a LeRobot recording a sensor of 10 fingers that reads seeded noise: add_touch.py RECORDING."""

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from drive_server import TOUCH

root, noise = Path(sys.argv[1]), np.random.default_rng(0)
for path in sorted(root.glob("data/*/*.parquet")):
    table = pq.read_table(path)
    readings = pa.array(noise.normal(5, 2, (len(table), 60)).tolist(), pa.list_(pa.float32()))
    pq.write_table(table.append_column(TOUCH, readings), path)
info = json.loads((root / "meta/info.json").read_text())
info["features"][TOUCH] = {"dtype": "float32", "shape": [60]}
(root / "meta/info.json").write_text(json.dumps(info))
