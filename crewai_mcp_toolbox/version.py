"""The package version, which servers are told as well."""

__version__ = "0.3.0"
