"""The three back ends that train and score a network.

``operators`` runs any model on PyTorch's own operators. ``cpu`` and ``cuda`` run simple models
faster, on fused kernels that are compiled for the model's shape. ``choice`` picks one of the three.
"""
