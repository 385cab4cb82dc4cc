"""A random Wan2.2 VAE."""

# mypy: disable-error-code="import-not-found, import-untyped"

from pathlib import Path

import torch
from diffusers import AutoencoderKLWan
from safetensors.torch import save_file
from weights import randomise, renamed

MEAN = """
    -0.2289 -0.0052 -0.1323 -0.2339 -0.2799 0.0174 0.1838 0.1557 -0.1382 0.0542 0.2813 0.0891
    0.1570 -0.0098 0.0375 -0.1825 -0.2246 -0.1207 -0.0698 0.5109 0.2665 -0.2108 -0.2158 0.2502
    -0.2055 -0.0322 0.1109 0.1567 -0.0729 0.0899 -0.2799 -0.1230 -0.0313 -0.1649 0.0117 0.0723
    -0.2839 -0.2083 -0.0520 0.3748 0.0152 0.1957 0.1433 -0.2944 0.3573 -0.0548 -0.1681 -0.0667
"""
STD = """
    0.4765 1.0364 0.4514 1.1677 0.5313 0.4990 0.4818 0.5013 0.8158 1.0344 0.5894 1.0901
    0.6885 0.6165 0.8454 0.4978 0.5759 0.3523 0.7135 0.6804 0.5833 1.4146 0.8986 0.5659
    0.7069 0.5338 0.4889 0.4917 0.4069 0.4999 0.6866 0.4093 0.5709 0.6065 0.6415 0.4944
    0.5726 1.2042 0.5458 1.6887 0.3971 1.0600 0.3943 0.5537 0.5444 0.4089 0.7468 0.7744
"""
ORIGINAL_NAMES = {
    r"^quant_conv": "conv1",
    r"^post_quant_conv": "conv2",
    r"\.conv_in\.": ".conv1.",
    r"\.norm_out\.": ".head.0.",
    r"\.conv_out\.": ".head.2.",
    r"(resnets\.\d)\.norm1": r"\1.residual.0",
    r"(resnets\.\d)\.conv1": r"\1.residual.2",
    r"(resnets\.\d)\.norm2": r"\1.residual.3",
    r"(resnets\.\d)\.conv2": r"\1.residual.6",
    r"conv_shortcut": "shortcut",
    r"down_blocks\.(\d)\.resnets": r"downsamples.\1.downsamples",
    r"down_blocks\.(\d)\.downsampler": r"downsamples.\1.downsamples.2",
    r"mid_block\.resnets\.0": "middle.0",
    r"mid_block\.attentions\.0": "middle.1",
    r"mid_block\.resnets\.1": "middle.2",
}


def tile(index: int) -> torch.Tensor:
    """RGB bytes [160, 320, 3], by the same formula as in the Rust tests."""
    row, column, colour = torch.meshgrid(torch.arange(160), torch.arange(320), torch.arange(3), indexing="ij")
    return (row * (3 + index) + column * (1 + 2 * colour) + row * column // (7 + colour) + 90 * index) % 256


def write(out: Path, width: int) -> None:
    mean, std = ([float(value) for value in values.split()] for values in (MEAN, STD))
    model = AutoencoderKLWan(
        base_dim=width,
        decoder_base_dim=4,
        z_dim=48,
        dim_mult=[1, 2, 4, 4],
        num_res_blocks=2,
        attn_scales=[],
        temperal_downsample=[False, True, True],
        is_residual=True,
        in_channels=12,
        out_channels=12,
        patch_size=2,
        scale_factor_spatial=16,
        latents_mean=mean,
        latents_std=std,
    ).eval()
    randomise(model)

    # One layer stands for the decoder, which is never read.
    tensors = {
        name: tensor
        for name, tensor in model.state_dict().items()
        if not name.startswith("decoder.") or name.startswith("decoder.conv_out.")
    }
    model.save_config(out / "wan/vae")
    in_f16 = {name: tensor.half() for name, tensor in tensors.items()}
    save_file(in_f16, out / "wan/vae/diffusion_pytorch_model.safetensors")
    # The published file is f32, which would double the committed one.
    dtype = torch.float32 if width == 160 else torch.bfloat16
    original = {name: tensor.to(dtype) for name, tensor in renamed(tensors, ORIGINAL_NAMES).items()}
    torch.save(original, out / "original/Wan2.2_VAE.pth")

    frames = [(tile(index) / 127.5 - 1).permute(2, 0, 1)[None, :, None] for index in range(2)]
    means = torch.cat([model.encode(frame).latent_dist.mode()[:, :, 0] for frame in frames])
    latents = (means - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
    save_file({"latents": latents.contiguous()}, out / "expected/wan.safetensors")
