"""Load datasets, partition them among clients, and augment their images."""
