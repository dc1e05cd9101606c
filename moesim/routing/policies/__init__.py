"""Routers that moesim can simulate without a trace."""
