"""Writes a folder with Llama-3.1-8B's shape, no weights, and a tokenizer of one word a token."""

import sys

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

folder, vocab_size = sys.argv[1], int(sys.argv[2])
LlamaConfig(
    architectures=["LlamaForCausalLM"],
    num_hidden_layers=32,
    hidden_size=4096,
    intermediate_size=14336,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=vocab_size,
    max_position_embeddings=131072,
    rope_theta=500000.0,
    dtype="bfloat16",
).save_pretrained(folder)
words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(vocab_size)}, "w0"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
