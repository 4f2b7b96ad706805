"""OAuth for remote servers, on the SDK's providers."""

from .authorizer import Authorizer, person_at_hand

__all__ = ["Authorizer", "person_at_hand"]
