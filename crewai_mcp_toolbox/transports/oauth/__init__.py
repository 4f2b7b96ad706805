"""OAuth for remote servers."""

from .authorizer import Authorizer, sign_in_pause
from .issuer import SignInError
from .store import TokenStore

__all__ = ["Authorizer", "SignInError", "TokenStore", "sign_in_pause"]
