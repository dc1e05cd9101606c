"""One file for each mechanism that a layer can hold."""
