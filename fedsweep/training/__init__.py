"""This package holds the models, a client's local training, and the back ends that compute it."""
