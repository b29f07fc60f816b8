"""Greedy text generation with distilgpt2 and a key-value cache. It downloads 350 MB from the Hugging Face hub.

    pip install "loopwright[torch]" transformers
    python examples/models/generate_text.py "The best way to learn is" --tokens 30

With --check it compares the text with that of transformers' own `generate`.
"""

import argparse

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import loopwright as lw

REPOSITORY = "distilbert/distilgpt2"
#: The tokens for line breaks and for the end of the text. Left to itself, so small a model repeats them.
SUPPRESSED = [198, 628, 50256]


class Step(torch.nn.Module):
    """From new tokens and each layer's keys and values, to the scores of the next token and the longer cache."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, tokens: torch.Tensor, past: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        cache = DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        scores = self.network(tokens, past_key_values=cache, logits_to_keep=1).logits
        return scores, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def empty_cache(network: torch.nn.Module, length: int = 0) -> list[np.ndarray]:
    config = network.config
    shape = (1, config.n_head, length, config.n_embd // config.n_head)
    return [np.zeros(shape, "float32") for _ in range(2 * config.n_layer)]


def import_step(network: torch.nn.Module) -> "lw.models.Model":
    """Both lengths are symbolic, so one build takes the prompt and then each token. It is scheduled for the latter."""
    new, old = (torch.export.Dim(name, max=network.config.n_positions // 2) for name in ("new", "old"))
    example = torch.zeros(1, 3, dtype=torch.int64), list(map(torch.from_numpy, empty_cache(network, 64)))
    model = lw.models.from_torch(Step(network).eval(), example, ({1: new}, [{2: old}] * len(example[1])))
    return model.expecting(new=1)


def generate(step: lw.Kernel, cache: list[np.ndarray], prompt: list[int], count: int) -> list[int]:
    tokens, new = list(prompt), prompt
    for _ in range(count):
        scores, *cache = step(np.array([new]), *cache)
        scores[..., SUPPRESSED] = -np.inf
        tokens += (new := [int(scores.argmax())])
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--tokens", type=int, default=30, help="how many to add")
    parser.add_argument("--float16", action="store_true", help="keep the weights in 16 bits")
    parser.add_argument("--check", action="store_true")
    options = parser.parse_args()
    tokenizer, network = AutoTokenizer.from_pretrained(REPOSITORY), AutoModelForCausalLM.from_pretrained(REPOSITORY)
    model, prompt = import_step(network), tokenizer.encode(options.prompt)
    step = lw.build(model.with_float16_weights() if options.float16 else model)
    tokens = generate(step, empty_cache(network), prompt, options.tokens)
    print(tokenizer.decode(tokens))
    if options.check:
        settings = {"max_new_tokens": options.tokens, "do_sample": False, "suppress_tokens": SUPPRESSED}
        is_same = network.generate(torch.tensor([prompt]), **settings)[0].tolist() == tokens
        print("transformers gives the same text" if is_same else "transformers gives another text")
        raise SystemExit(int(not is_same))


if __name__ == "__main__":
    main()
