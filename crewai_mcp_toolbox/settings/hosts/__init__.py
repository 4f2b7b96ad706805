"""One reader for each host's config format. All of them give the same entries."""
