"""Writes a serving scenario as the commands that launch it in SGLang or vLLM."""
