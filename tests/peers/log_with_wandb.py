"""Log a run's rows and videos with the official client: log_with_wandb.py ROWS.jsonl VIDEOS PROJECT."""

import json
import math
import sys
from pathlib import Path

import wandb


def main(rows: str, videos: str, project: str) -> None:
    with wandb.init(project=project, id="official", settings=wandb.Settings(x_disable_stats=True)) as run:
        for line in Path(rows).read_text().splitlines():
            row = {key: math.nan if value is None else value for key, value in json.loads(line).items()}
            video = Path(videos, f"step-{row['step']:08}.mp4")
            if video.exists():
                row["eval/video"] = wandb.Video(str(video), format="mp4")
            run.log(row, step=row["step"])


if __name__ == "__main__":
    main(*sys.argv[1:])
