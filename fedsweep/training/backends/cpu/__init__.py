"""Fused CPU kernels for models made of convolutions, pooling, ReLU and dense layers.

Read ``layout`` and ``vectors`` first, then a layer such as ``dense``, and then ``backend``.
docs/explanation/backends.md explains the design.

The kernels take a *block* of 16 examples at a time, with one example in each *lane* of a SIMD
vector. A function marked ``@kernel`` takes sizes, and returns the kernel that is compiled for them.
Its inner function ``run`` is the kernel's code.
"""
