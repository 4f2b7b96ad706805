"""A client's tools for agent frameworks. Each adapter imports its own framework and no other."""
