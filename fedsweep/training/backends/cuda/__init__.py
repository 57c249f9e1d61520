"""Fused CUDA kernels for models made of convolutions, pooling, ReLU and dense layers.

Read ``model.cu`` first, then a layer, then ``backend.py``. docs/backends.md gives the design.
"""
