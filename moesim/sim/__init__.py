"""Streams, shared links and the event loop. Nothing here knows of training."""
