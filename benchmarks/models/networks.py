"""The models that are timed, each as a PyTorch module and as an ONNX file. The files are made once, under build/."""

import functools
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[2] / "build" / "models"
#: The network of each case, and its tokens.
CASES = {
    "minilm_128": ("minilm", 128),
    "minilm_12": ("minilm", 12),
    "resnet18": ("resnet18", 0),
    "resnet50": ("resnet50", 0),
    "distilgpt2_32": ("distilgpt2", 32),
}
_RESNETS = {"resnet18": {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}, "resnet50": {}}


def inputs(case: str) -> list[np.ndarray]:
    (network, length), random = CASES[case], np.random.default_rng(0)
    if not length:
        return [random.standard_normal((1, 3, 224, 224), "float32")]
    tokens = random.integers(1000, 30000, (1, length))
    return [tokens, np.ones_like(tokens), np.zeros_like(tokens)] if network == "minilm" else [tokens]


@functools.cache
def module(network: str):
    """It takes tensors and gives one. The ResNets have seeded random weights, and the others their published ones."""
    import torch
    import transformers

    class Encoder(torch.nn.Module):
        def forward(self, tokens, mask, types):
            return self.inner(input_ids=tokens, attention_mask=mask, token_type_ids=types).last_hidden_state

    class Decoder(torch.nn.Module):
        def forward(self, tokens):
            return self.inner(tokens, use_cache=False).logits

    class Classifier(torch.nn.Module):
        def forward(self, image):
            return self.inner(image).logits

    torch.manual_seed(0)
    if network == "minilm":
        outer, inner = Encoder(), transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    elif network == "distilgpt2":
        outer, inner = Decoder(), transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    else:
        config = transformers.ResNetConfig(num_labels=1000, **_RESNETS[network])
        outer, inner = Classifier(), transformers.ResNetForImageClassification(config)
    outer.inner = inner
    return outer.eval()


def onnx_file(case: str) -> Path:
    """MiniLM's is the published one, with a symbolic batch and length. PyTorch exports the others."""
    network, _ = CASES[case]
    if network == "minilm":
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    if not (path := FOLDER / f"{case}.onnx").exists():
        import torch

        FOLDER.mkdir(parents=True, exist_ok=True)
        torch.onnx.export(module(network), tuple(map(torch.from_numpy, inputs(case))), path, verbose=False)
    return path


def ort_call(path: Path, arrays: list[np.ndarray], threads: int):
    """With all graph optimizations, which is ONNX Runtime's default."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = {each.name: array for each, array in zip(session.get_inputs(), arrays, strict=True)}
    return lambda: session.run(None, feed)[0]
