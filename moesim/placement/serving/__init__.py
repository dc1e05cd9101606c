"""Placements for a pool that serves: for its decode or its prefill step."""
