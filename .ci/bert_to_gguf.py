#!/usr/bin/env python3
"""Turns a BERT checkpoint into a float32 GGUF file that llama-server can load.

Usage: bert_to_gguf.py MODEL_DIR OUT.gguf

MODEL_DIR holds config.json, tokenizer.json and model.safetensors. A checkpoint with a
classifier becomes a reranker. Any other becomes an embedder that averages its tokens.
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import safetensors.numpy

ARCHITECTURE = gguf.MODEL_ARCH.BERT


def add_shape(out: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_head_count(config["num_attention_heads"])
    out.add_layer_norm_eps(config["layer_norm_eps"])
    out.add_token_type_count(config["type_vocab_size"])
    out.add_causal_attention(False)


def respell(piece: str) -> str:
    """Returns a WordPiece token in llama.cpp's spelling.

    BERT marks the pieces that continue a word, and llama.cpp those that start one.
    """
    is_special = piece.startswith("[") and piece.endswith("]")
    if is_special or piece.startswith("##"):
        return piece.removeprefix("##")
    return f"\N{LOWER ONE EIGHTH BLOCK}{piece}"


def add_tokenizer(out: gguf.GGUFWriter, ids: dict[str, int]) -> None:
    out.add_tokenizer_model("bert")
    out.add_token_list([respell(piece) for piece in sorted(ids, key=ids.__getitem__)])
    out.add_bos_token_id(ids["[CLS]"])
    out.add_eos_token_id(ids["[SEP]"])
    out.add_sep_token_id(ids["[SEP]"])
    out.add_unk_token_id(ids["[UNK]"])
    out.add_pad_token_id(ids["[PAD]"])
    # The model was trained with one [SEP] between a query and its document. llama.cpp
    # ends the query with one already, and would add a second.
    out.add_add_eos_token(True)
    out.add_add_sep_token(False)


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    source, target = map(Path, sys.argv[1:])
    config = json.loads((source / "config.json").read_bytes())
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    tensors = safetensors.numpy.load_file(source / "model.safetensors")
    is_reranker = "classifier.weight" in tensors

    # The file gets its name last, so that an interrupted run leaves no half model.
    partial = target.with_name(target.name + ".part")
    out = gguf.GGUFWriter(partial, gguf.MODEL_ARCH_NAMES[ARCHITECTURE])
    add_shape(out, config)
    add_tokenizer(out, tokenizer["model"]["vocab"])
    pooling = gguf.PoolingType.RANK if is_reranker else gguf.PoolingType.MEAN
    out.add_pooling_type(pooling)

    names = gguf.get_tensor_name_map(ARCHITECTURE, config["num_hidden_layers"])
    # A reranker's score comes from two layers, with a tanh between them.
    head = {"pooler.dense": "cls", "classifier": "cls.output"}
    for name, values in sorted(tensors.items()):
        layer, _, kind = name.removeprefix("bert.").rpartition(".")
        if kind == "position_ids" or (layer in head and not is_reranker):
            continue
        renamed = head.get(layer) or names.get_name(layer)
        if renamed is None:
            sys.exit(f"unexpected tensor: {name}")
        out.add_tensor(f"{renamed}.{kind}", values)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    partial.replace(target)


if __name__ == "__main__":
    main()
