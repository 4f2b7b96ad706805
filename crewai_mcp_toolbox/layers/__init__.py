"""One wrapper around a tool source for each feature. ``core/source.py`` has the interface."""
