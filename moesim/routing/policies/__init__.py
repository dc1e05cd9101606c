"""Routers that moesim can simulate without a trace."""

from moesim.routing.policies.generate import generate_trace

__all__ = ["generate_trace"]
