"""Fused CPU kernels for models made of convolutions, pooling, ReLU and dense layers.

Read ``vectors`` first, then a layer, then ``backend``. docs/backends.md gives the design.
"""
