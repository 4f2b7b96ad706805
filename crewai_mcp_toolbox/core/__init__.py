"""A client's life, its catalog and its calls. Features are not here, but in ``layers``."""
