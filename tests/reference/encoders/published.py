"""Writes what `transformers` makes of one image with DINOv2 and of one instruction with T5.

    python published.py encoders/tests/encoders/fixtures/expected/published.safetensors
"""

import sys

import torch
from safetensors.torch import save_file
from torch.nn.functional import affine_grid, avg_pool2d, grid_sample
from transformers import AutoModel, AutoTokenizer, T5EncoderModel

INSTRUCTION = "watch the video carefully, then place the red cube on the second target"


def slots() -> dict[str, torch.Tensor]:
    """Every tenth of the 81, at both resolutions."""
    colour, y, x = torch.meshgrid(torch.arange(3), torch.arange(256), torch.arange(256), indexing="ij")
    image = ((x * x // 97 + y * (colour + 2) + 90 * ((x // 40 + y // 30) % 2)) % 256)[None] / 255
    crop = affine_grid(torch.tensor([[[0.95, 0, 0], [0, 0.95, 0]]]), [1, 3, 252, 252], align_corners=False)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).reshape(2, 3, 1, 1)
    pixels = (grid_sample(image, crop, align_corners=False) - mean) / deviation
    model = AutoModel.from_pretrained("facebook/dinov2-small")
    patches = model(pixels).last_hidden_state[0, 1:]
    return {
        "dinov2": avg_pool2d(patches.T.reshape(-1, 18, 18), 2).flatten(1).T[::10].contiguous(),
        "dinov2_126": model(avg_pool2d(pixels, 2)).last_hidden_state[0, 1::10].contiguous(),
    }


def tokens() -> torch.Tensor:
    name = "google-t5/t5-small"
    inputs = AutoTokenizer.from_pretrained(name)(INSTRUCTION, return_tensors="pt")
    return T5EncoderModel.from_pretrained(name)(**inputs).last_hidden_state[0]


if __name__ == "__main__":
    with torch.no_grad():
        save_file({**slots(), "t5": tokens()}, sys.argv[1])
