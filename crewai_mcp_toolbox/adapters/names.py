"""Tool names that providers accept, unique, and the same from run to run."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

_LONGEST = 64


def provider_safe(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_")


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
        if not free or len(form) > _LONGEST:
            digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
            form = f"{form[: _LONGEST - 9].rstrip('_')}_{digest}"
        chosen[name] = form
    return chosen


def _lettered(name: str) -> str:
    return name if name[:1].isalpha() else f"tool_{name.lstrip('_')}".rstrip("_")
