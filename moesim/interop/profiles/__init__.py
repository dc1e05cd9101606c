"""PyTorch profiler traces, of one rank or many: where the time went, in the parts of moesim's own breakdown."""

from moesim.interop.profiles.profile import Profile, read_profile
from moesim.interop.profiles.stream import is_profile

__all__ = ["Profile", "is_profile", "read_profile"]
