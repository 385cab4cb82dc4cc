"""torch_save.py FOLDER: time a blocking save of the base model's weights and of AdamW's moments."""

import json
import sys
import time
from pathlib import Path

import torch

from fact import CONFIGS, Fact, Optimizer, Recipe

if __name__ == "__main__":
    model = Fact(CONFIGS["base"]).to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = Optimizer(model, Recipe())
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 1e-6)
    optimizer.step(0).item()
    path = Path(sys.argv[1]) / "checkpoint.pt"
    began = time.perf_counter()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.adamw.state_dict()}, path)
    print(json.dumps({"seconds": time.perf_counter() - began, "bytes": path.stat().st_size}))
