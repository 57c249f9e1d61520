"""A grid of federations, each valued round by round."""
