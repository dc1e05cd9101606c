"""A real expert-parallel MoE layer in PyTorch, and the benchmarks that time it and its parts.

Nothing here may import more than validation/requirements.txt lists, so that it runs on a bare cluster node.
"""
