"""Fused CUDA kernels for models made of convolutions, pooling, ReLU and dense layers.

Read ``model.cu`` first, then a layer such as ``dense.cu``, and then ``backend.py``.
docs/explanation/backends.md explains the design.
"""
