"""Sentence embeddings with all-MiniLM-L6-v2, from its ONNX file. It downloads 90 MB from the Hugging Face hub.

    pip install "loopwright[onnx]" huggingface_hub tokenizers
    python examples/models/embed_sentences.py "A man is eating." "Someone has a meal." "It is raining."

With --check it compares the result with that of the sentence-transformers package.
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import loopwright as lw

REPOSITORY, ORIGINAL = "Xenova/all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A man is eating.", "Someone has a meal at home.", "It is raining."]
#: The model was trained on texts of up to this many tokens.
LONGEST = 256


def embed(sentences: list[str]) -> np.ndarray:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(LONGEST)
    encodings = tokenizer.encode_batch(sentences)
    tokens, mask = np.array([each.ids for each in encodings]), np.array([each.attention_mask for each in encodings])

    encoder = lw.build(lw.models.from_onnx(hf_hub_download(REPOSITORY, "onnx/model.onnx")))
    states = encoder(input_ids=tokens, attention_mask=mask, token_type_ids=np.zeros_like(tokens))

    totals = (states * mask[..., None]).sum(axis=1)
    return totals / np.linalg.norm(totals, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--check", action="store_true")
    options = parser.parse_args()
    vectors = embed(options.sentences)
    for sentence, similarity in zip(options.sentences, vectors @ vectors[0], strict=True):
        print(f"{similarity:6.3f}  {sentence}")
    if options.check:
        from sentence_transformers import SentenceTransformer

        error = np.abs(vectors - SentenceTransformer(ORIGINAL).encode(options.sentences)).max()
        print(f"largest difference from sentence-transformers: {error:.1e}")
        raise SystemExit(int(not error < 1e-5))


if __name__ == "__main__":
    main()
