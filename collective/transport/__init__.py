"""Connections between nodes, and the executors that run programs over them."""
