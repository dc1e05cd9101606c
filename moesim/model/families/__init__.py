"""Reads a config.json as data, by its family. Nothing in it is executed."""
