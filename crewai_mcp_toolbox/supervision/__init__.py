"""Keeps servers up: states, the respawn budget, health checks and replicas."""

from .replicas import Server

__all__ = ["Server"]
