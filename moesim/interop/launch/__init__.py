"""Launch scripts in and out. Nothing in a script is ever executed."""

from moesim.interop.launch.importing import ImportedLaunch, import_launch

__all__ = ["ImportedLaunch", "import_launch"]
