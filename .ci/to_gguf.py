#!/usr/bin/env python3
"""Turns a SmolLM2 checkpoint into a Q8_0 GGUF file that llama-server can load.

Usage: to_gguf.py MODEL_DIR OUT.gguf
Needs: pip install gguf numpy safetensors (no torch).

MODEL_DIR holds config.json, tokenizer.json, tokenizer_config.json and the
*.safetensors weights. Only the plain llama architecture with SmolLM's
byte-level BPE tokenizer is handled; anything else is refused.

Weights are stored as Q8_0 because conda-forge's CPU build of llama.cpp uses
SSE3 only, and there F16 weights run about five times slower.
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors
from numpy.typing import NDArray

Json = dict[str, Any]
Floats = NDArray[np.float32]

Q8_0 = gguf.GGMLQuantizationType.Q8_0

# These two tables give GGUF's name for each of the checkpoint's tensors.
TOP_LEVEL = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    # A model with tied embeddings does not have this tensor.
    "lm_head": "output",
}
PER_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def gguf_name(name: str) -> str:
    stem = name.removesuffix(".weight")
    if stem in TOP_LEVEL:
        return f"{TOP_LEVEL[stem]}.weight"
    layer, _, part = stem.removeprefix("model.layers.").partition(".")
    if part not in PER_LAYER:
        sys.exit(f"unexpected tensor: {name}")
    return f"blk.{layer}.{PER_LAYER[part]}.weight"


def as_float32(tensor: Json) -> Floats:
    kind = tensor["dtype"]
    raw = tensor["data"]
    if kind == "BF16":
        # numpy lacks bfloat16, which is the top half of a float32.
        values = (np.frombuffer(raw, "<u2").astype(np.uint32) << 16).view(np.float32)
    elif kind == "F16":
        values = np.frombuffer(raw, "<f2").astype(np.float32)
    elif kind == "F32":
        values = np.frombuffer(raw, "<f4").astype(np.float32)
    else:
        sys.exit(f"unsupported tensor type: {kind}")
    return values.reshape(tensor["shape"])


def interleave_rotary_rows(matrix: Floats, head_size: int) -> Floats:
    """Reorders the rows of a Q or K projection, head by head.

    The checkpoint rotates row i together with row i + head_size/2, whereas
    llama.cpp rotates neighbouring rows. Without this step the model still
    loads, but writes nonsense.
    """
    half = head_size // 2
    order = []
    for head_start in range(0, len(matrix), head_size):
        for row in range(head_start, head_start + half):
            order += [row, row + half]
    return matrix[order]


def add_shape(out: gguf.GGUFWriter, config: Json, head_size: int) -> None:
    out.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    out.add_quantization_version(gguf.GGML_QUANT_VERSION)
    out.add_vocab_size(config["vocab_size"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_dimension_count(head_size)
    out.add_rope_freq_base(float(config["rope_theta"]))


def add_tokenizer(
    out: gguf.GGUFWriter, config: Json, tokenizer: Json, tokenizer_config: Json
) -> None:
    # This dict has the text and the kind of each token, by the token's id.
    pieces = {
        token_id: (text, gguf.TokenType.NORMAL)
        for text, token_id in tokenizer["model"]["vocab"].items()
    }
    for added in tokenizer["added_tokens"]:
        kind = (
            gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        )
        pieces[added["id"]] = (added["content"], kind)
    table = [
        pieces.get(token_id, (f"<unused{token_id}>", gguf.TokenType.UNUSED))
        for token_id in range(config["vocab_size"])
    ]
    # A checkpoint writes a merge as "a b" or as ["a", "b"], and GGUF takes the first.
    merges = [
        merge if isinstance(merge, str) else " ".join(merge)
        for merge in tokenizer["model"]["merges"]
    ]

    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list([text for text, _ in table])
    out.add_token_types([kind for _, kind in table])
    out.add_token_merges(merges)
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)
    if "chat_template" in tokenizer_config:
        out.add_chat_template(tokenizer_config["chat_template"])


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    source, target = map(Path, sys.argv[1:])

    def load(name: str) -> Any:
        try:
            return json.loads((source / name).read_text(encoding="utf-8"))
        except OSError as error:
            sys.exit(f"cannot read {source / name}: {error.strerror}")

    config = load("config.json")
    tokenizer = load("tokenizer.json")
    if config.get("model_type") != "llama" or config.get("rope_scaling"):
        sys.exit("only the llama architecture without rope scaling is supported")
    splitters = (tokenizer["pre_tokenizer"] or {}).get("pretokenizers", [])
    if [splitter["type"] for splitter in splitters] != ["Digits", "ByteLevel"]:
        sys.exit("only SmolLM's tokenizer is supported")
    shards = sorted(source.glob("*.safetensors"))
    if not shards:
        sys.exit(f"no .safetensors file in {source}")

    # The file gets its name last, so that an interrupted run leaves no half model.
    partial = target.with_name(target.name + ".part")
    head_size = config["hidden_size"] // config["num_attention_heads"]
    out = gguf.GGUFWriter(partial, "llama")
    add_shape(out, config, head_size)
    add_tokenizer(out, config, tokenizer, load("tokenizer_config.json"))
    for shard in shards:
        for name, tensor in sorted(safetensors.deserialize(shard.read_bytes())):
            values = as_float32(tensor)
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                values = interleave_rotary_rows(values, head_size)
            if values.ndim == 1:
                # The vectors of the norm layers have to stay float32.
                out.add_tensor(gguf_name(name), values)
            else:
                out.add_tensor(
                    gguf_name(name), gguf.quantize(values, Q8_0), raw_dtype=Q8_0
                )
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    partial.replace(target)
    print(f"wrote {target} ({target.stat().st_size / 1e6:.0f} MB)")


if __name__ == "__main__":
    main()
