"""Pays the parties of a vertical federation, who hold different columns of the same rows.

The active party holds the label, and pays the passive parties for what their columns add to its
model's score. That is treated as a bankruptcy problem: the estate is the gain from all passive
parties together, and a party's claim is the gain from its columns alone.
"""
