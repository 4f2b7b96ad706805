"""The names under which frameworks list a tool. They suit every provider, and are the same from run to run."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache

_LONGEST = 64
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def provider_safe(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_")


def snake_case(name: str) -> str:
    """CrewAI's spelling of a name. Filters need it in programs that never import CrewAI."""
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    words = "_".join(re.findall(r"[a-z\d]+", re.sub("['\"]", "", _WORD_BREAK.sub(" ", letters).lower())))
    words = f"_{words}" if words[:1].isdigit() else words
    return words if len(words) <= _LONGEST else _with_digest(words, words)


@lru_cache(maxsize=32_768)
def spellings(name: str) -> tuple[str, ...]:
    """The name, and every other that a framework may list its tool under."""
    forms = {_lettered(provider_safe(name)), _lettered(snake_case(name))}
    return tuple(dict.fromkeys([name, *forms, *(_with_digest(form, name) for form in forms)]))


def safe_names(
    names: Iterable[str], clean: Callable[[str], str] = provider_safe, given: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Each name's safe form, whatever their order. Those ``given`` out earlier stay as they are."""
    chosen = dict(given or {})
    forms = {name: _lettered(clean(name)) for name in names if name not in chosen}
    wanted, taken = Counter(forms.values()), set(chosen.values())
    for name, form in forms.items():
        # Of several that share a form, only the one that is already spelt so keeps it.
        free = form not in taken and (wanted[form] == 1 or form == name) and (form != "tool" or name == form)
        chosen[name] = form if free and len(form) <= _LONGEST else _with_digest(form, name)
    return chosen


def _with_digest(form: str, name: str) -> str:
    return f"{form[: _LONGEST - 9].rstrip('_')}_{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


def _lettered(name: str) -> str:
    return name if name[:1].isalpha() else f"tool_{name.lstrip('_')}".rstrip("_")
