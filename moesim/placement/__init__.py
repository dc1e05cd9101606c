"""The parts of the placement optimiser. They work on arrays of [layers, slots], all layers at once."""
