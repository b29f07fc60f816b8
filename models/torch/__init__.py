"""Reading PyTorch models, from `torch.export` and from `torch.compile`. Both give graphs of ATen operators."""
