"""Launching server processes, and making sure that their whole trees end. It knows no MCP."""

from .child import Child
from .launcher import LaunchError, find_program
from .reaper import reaper
from .tree import memory_of

__all__ = ["Child", "LaunchError", "find_program", "memory_of", "reaper"]
