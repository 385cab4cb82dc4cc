"""Random weights, and their names in Wan's own checkpoints."""

# mypy: disable-error-code="import-not-found, import-untyped"

import re

import torch


def randomise(model: torch.nn.Module) -> None:
    """Gains start at one, which would hide a mix-up. Values are rounded so that f16 and bf16 both hold them exactly."""
    for name, parameter in model.named_parameters():
        if name.endswith(("gamma", "layer_norm.weight")):
            parameter.uniform_(0.5, 1.5)
        elif "relative_attention_bias" in name:
            parameter.normal_()
        parameter.copy_(parameter.bfloat16().half())


def renamed(tensors: dict[str, torch.Tensor], rules: dict[str, str]) -> dict[str, torch.Tensor]:
    """Applies to each name every rule that matches, in order."""

    def rename(name: str) -> str:
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): tensor for name, tensor in tensors.items()}
