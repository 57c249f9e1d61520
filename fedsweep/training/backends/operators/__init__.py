"""The PyTorch back end, which trains and scores any model on PyTorch's own operators."""
