"""A random umT5 and T5, and the real Flan-T5."""

# mypy: disable-error-code="import-not-found, import-untyped"

import json
import string
from pathlib import Path

import torch
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    AutoTokenizer,
    PreTrainedTokenizerFast,
    T5Config,
    T5EncoderModel,
    T5ForConditionalGeneration,
    UMT5Config,
    UMT5EncoderModel,
)
from weights import randomise, renamed

MOST_TOKENS = 100
SHORT_TEXTS = [
    "Pick up the yellow bottle on the table.",
    "",
    " \ufeffopen  the\t&amp;lt;red&amp;gt;\nbox\x07 &amp; don\u2019t \u201cdrop\u201d it\uff0ccafe\u0301 \u676f ",
]
# It is cut, and what is left reaches every bucket of distances.
LONG_TEXT = " ".join(f"Move block {index} onto the tray, then wait." for index in range(12))
WORDS = "the up on it box bottle table pick open move block then cube left right"
ORIGINAL_NAMES = {
    r"^shared": "token_embedding",
    r"^encoder\.final_layer_norm": "norm",
    r"^encoder\.block\.(\d+)\.layer": r"blocks.\1",
    r"\.0\.layer_norm": ".norm1",
    r"\.1\.layer_norm": ".norm2",
    r"\.0\.SelfAttention\.relative_attention_bias": ".pos_embedding.embedding",
    r"\.0\.SelfAttention": ".attn",
    r"\.1\.DenseReluDense\.wi_0": ".ffn.gate.0",
    r"\.1\.DenseReluDense\.wi_1": ".ffn.fc1",
    r"\.1\.DenseReluDense\.wo": ".ffn.fc2",
}


def tiny_tokenizer() -> Tokenizer:
    special = ["<pad>", "</s>", "<unk>"]
    letters = "▁é" + string.ascii_letters + string.digits + string.punctuation
    pieces = [(piece, 0.0) for piece in special] + [("▁" + word, -3.0) for word in WORDS.split()]
    tokenizer = Tokenizer(models.Unigram(pieces + [(letter, -5.0) for letter in letters], unk_id=2))
    tokenizer.add_special_tokens(special)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return tokenizer


def record(file: Path, model: torch.nn.Module, tokenizer: PreTrainedTokenizerFast, texts: list[str]) -> None:
    """As Wan's pipeline does it: one padded batch, whose padding is then dropped. Each tensor is named by its text."""
    cleaned = [prompt_clean(text) for text in texts]
    batch = tokenizer(cleaned, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt")
    states = model.eval()(batch.input_ids, batch.attention_mask).last_hidden_state
    save_file({text: x[mask.bool()] for text, x, mask in zip(texts, states, batch.attention_mask, strict=True)}, file)


def record_tiny(file: Path, model: torch.nn.Module) -> None:
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tiny_tokenizer(), pad_token="<pad>", eos_token="</s>")
    record(file, model, tokenizer, [*SHORT_TEXTS, LONG_TEXT])


def write_umt5(out: Path, xxl_layers: bool) -> None:
    width, head, heads, hidden = (4096, 64, 64, 10240) if xxl_layers else (32, 8, 6, 64)
    config = UMT5Config(vocab_size=128, d_model=width, d_kv=head, num_heads=heads, d_ff=hidden, num_layers=3)
    model = UMT5EncoderModel(config)
    randomise(model)
    record_tiny(out / "expected/umt5.safetensors", model)

    model.bfloat16().save_pretrained(out / "umt5/text_encoder", max_shard_size="500MB" if xxl_layers else "50KB")
    (out / "umt5/tokenizer").mkdir(exist_ok=True)
    tiny_tokenizer().save(str(out / "umt5/tokenizer/tokenizer.json"), pretty=False)

    tensors = {name: tensor for name, tensor in model.state_dict().items() if "embed_tokens" not in name}
    torch.save(renamed(tensors, ORIGINAL_NAMES), out / "original/models_t5_umt5-xxl-enc-bf16.pth")
    # The same tokenizer in other bytes, with settings that must not reach the encoder.
    tokenizer = tiny_tokenizer()
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8)
    (out / "original/google/umt5-xxl/tokenizer.json").write_text(json.dumps(json.loads(tokenizer.to_str())))


def write_t5(out: Path) -> None:
    """With a decoder, in f32."""
    config = T5Config(vocab_size=128, d_model=20, d_kv=6, num_heads=3, d_ff=36, num_layers=2, num_decoder_layers=1)
    model = T5ForConditionalGeneration(config)
    randomise(model)
    model.save_pretrained(out / "t5")
    (out / "t5/generation_config.json").unlink()
    tiny_tokenizer().save(str(out / "t5/tokenizer.json"), pretty=False)
    record_tiny(out / "expected/t5.safetensors", T5EncoderModel.from_pretrained(out / "t5"))


def write_flan_t5(out: Path, folder: Path) -> None:
    model, tokenizer = T5EncoderModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    record(out / "expected/flan-t5-small.safetensors", model, tokenizer, [*SHORT_TEXTS, LONG_TEXT])
