"""How long things take and how much memory they need: kernels, links, blocks and stages."""
