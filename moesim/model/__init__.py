"""What is trained: architectures, presets, config.json files and the operators of a layer."""
