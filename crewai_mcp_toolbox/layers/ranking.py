"""Ranks tools for a query: BM25F over their stemmed words, fused with the nearness of embeddings if given. No I/O.

The scoring is ours, since SQLite's FTS5 ranks worse on public sets, and bm25s leaves a thread running for good.
"""

import math
import re
import threading
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import Stemmer

from ..values.results import ToolSpec

_CJK = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af"
_IS_CJK = re.compile(f"[{_CJK}]")
_WORD = re.compile(rf"[{_CJK}]+|[^\W_{_CJK}]+")
_CASE_CHANGE = re.compile(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
# Not up, down, off and out, which tell scroll_up from scroll_down.
_STOP_WORDS = frozenset(
    """
    a about after again all also am an and any are as at be because been before being both but by can could d did do
    does doing each few for from had has have having he her here him his how i if in into is it its just ll m me more
    most my no nor not now of on once only or other our over own re s same she should so some such t than that the their
    them then there these they this those through to too under until ve very was we were what when where which while
    who whom why will with would you your
    """.split()  # noqa: SIM905
)
# The words in a value, such as a quotation or a path, say little of the tool that a task needs. The value's kind says
# more. These are the patterns of values, in the order in which they are tried, each with the words for its kind.
_KINDS = {
    r"""(?<!\w)(?:"[^"\n]{1,300}"|'[^'\n]{1,300}'|`[^`\n]{1,300}`|\u201c[^\u201d\n]{1,300}\u201d)(?!\w)""": "",
    r"\b(?:https?://|www\.)[!-~]+": "url",
    r"(?<![\w.+-])[\w.+-]+@[\w-]+\.[\w.-]+": "email",
    r"\b\d{1,3}(?:\.\d{1,3}){3}\b": "ip address",
    r"(?<![\w.-])[\w.-]+\.(?:com|org|net|io|dev|edu|gov)\b(?:/[!-~]*)?": "domain url",
    r"(?<![\w.~:/\\*-])[\w.~:/\\*-]*[\w*]\.[a-z][a-z\d]{1,4}(?![\w/\\])": "file path",
    r"(?<![\w.~/])(?:~|\.{0,2}|[A-Za-z]:)[/\\][\w.-][\w./\\-]*": "directory path",
    r"\b[A-Z][A-Z\d]+-\d+\b": "issue key",
    r"\b\d{1,2}:\d\d\b": "time",
    r"(?<![\w.@-])[\w.@-]+/[\w./-]+": "",  # such as acme/site or Europe/Oslo
    r"(?:(?<=\bnamed )|(?<=\bcalled )|(?<=\btitled ))\w[\w.-]*": "",
}
_VALUE = re.compile("|".join(f"({pattern})" for pattern in _KINDS), re.ASCII)
# People and tools use different words for the same few things.
_SYNONYMS = (
    *("get show read fetch view retrieve", "create make new", "write save put", "update edit change modify replace"),
    *("delete remove", "search find look", "navigate go visit open", "run execute"),
    *("directory folder", "issue ticket bug", "repository repo"),
)
_IN_VALUE, _SYNONYM, _KIND = 0.25, 0.5, 0.7  # what such a word is worth, beside 1 for a word of the query itself
_WHOLE_NAME = 0.5  # the bonus for a name that has only words of the query, so that get_page beats get_page_history
_WEIGHTS = (3, 1, 1 / 3)  # of a word in the name, the description and the parameters
_K1, _B = 1.2, 0.75  # the usual ones
_LONGEST = 4000  # characters of a query, and of each field
_FUSION = 10  # reciprocal rank fusion: the larger, the less a first place counts
_FUSED = 100  # places of each ranking

_stemmer, _stemming = Stemmer.Stemmer("english"), threading.Lock()


class Index:
    def __init__(self, specs: Sequence[ToolSpec]) -> None:
        self.specs = specs
        self._places = {spec.name.lower(): place for place, spec in enumerate(specs)}
        documents = [_weighted_words(spec) for spec in specs]
        lengths = np.array([sum(document.values()) for document in documents])
        damping = _K1 * (1 - _B + _B * lengths * len(specs) / (lengths.sum() or 1))
        found: dict[str, dict[int, float]] = {}
        for place, document in enumerate(documents):
            for word, weight in document.items():
                found.setdefault(word, {})[place] = weight
        self._scores = {}  # for each word: the tools that have it, and what it is worth to each
        for word, weights in found.items():
            places, counts = np.array(list(weights)), np.array(list(weights.values()))
            rarity = math.log(1 + (len(specs) - len(places) + 0.5) / (len(places) + 0.5))
            self._scores[word] = (places, rarity * counts / (counts + damping[places]))

        names = [set(_words(spec.name)) - set(_words(spec.server)) or set(_words(spec.name)) for spec in specs]
        self._name_sizes = np.array([len(name) or 1 for name in names])
        self._named: dict[str, list[int]] = {}  # for each word: the tools that have it in their name
        for place, name in enumerate(names):
            for word in name:
                self._named.setdefault(word, []).append(place)

    def search(self, query: str, limit: int, nearness: Any = None) -> list[ToolSpec]:
        """``nearness`` has a score for each tool. By words alone, a tool that shares none is not found."""
        ranked = self._by_words(query, max(limit, _FUSED))
        if nearness is not None:
            scores: dict[int, float] = {}
            for ranking in (_best(nearness, max(limit, _FUSED)), ranked):
                for rank, place in enumerate(ranking, 1):
                    scores[place] = scores.get(place, 0) + 1 / (_FUSION + rank)
            ranked = sorted(scores, key=lambda place: -scores[place])
        if (named := self._places.get(query.strip().lower())) is not None:
            ranked = [named, *(place for place in ranked if place != named)]
        return [self.specs[place] for place in ranked[:limit]]

    def _by_words(self, query: str, limit: int) -> list[int]:
        scores, in_name = np.zeros(len(self.specs)), np.zeros(len(self.specs))
        for word, weight in sorted(_query_words(query).items()):
            if word in self._scores:
                places, worth = self._scores[word]
                scores[places] += weight * worth
                in_name[self._named.get(word, [])] += weight
        scores *= 1 + _WHOLE_NAME * (in_name / self._name_sizes) ** 3
        return [place for place in _best(scores, limit) if scores[place] > 0]


def text_to_embed(spec: ToolSpec) -> str:
    return f"{_CASE_CHANGE.sub(' ', spec.name).replace('_', ' ')}: {spec.description[:_LONGEST]}"


def unit_vectors(vectors: Any, count: int) -> Any:
    """Raises ValueError or TypeError unless they are ``count`` rows of numbers."""
    matrix = np.asarray(list(vectors), dtype=np.float32)
    if matrix.ndim != 2 or len(matrix) != count or not np.isfinite(matrix).all():
        raise ValueError
    return matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)


def stacked(vectors: Sequence[Any]) -> Any:
    return np.stack(vectors)


def _best(scores: Any, limit: int) -> list[int]:
    places: list[int] = np.argsort(-scores, kind="stable")[:limit].tolist()
    return places


def _query_words(query: str) -> dict[str, float]:
    """Each word to look for, and its weight."""
    query, kinds = query[:_LONGEST], list(_KINDS.values())
    plain = set(_words(_VALUE.sub(" ", query)))
    weighed = [(plain, 1.0)]
    for found in _VALUE.finditer(query):
        kind = kinds[(found.lastindex or 0) - 1]
        extension = found[0].rpartition(".")[2] if kind == "file path" else ""
        weighed += [(set(_words(found[0])), _IN_VALUE if plain else 1), (set(_words(f"{kind} {extension}")), _KIND)]
    weighed += [(set(group), _SYNONYM) for group in map(_words, _SYNONYMS) if plain.intersection(group)]
    return {word: weight for words, weight in sorted(weighed, key=lambda pair: pair[1]) for word in words}


def _weighted_words(spec: ToolSpec) -> dict[str, float]:
    name = _words(f"{spec.name} {spec.title or spec.annotations.get('title') or ''}")
    properties = spec.input_schema.get("properties")
    parameters = " ".join(
        f"{key} {part.get('description', '') if isinstance(part, dict) else ''}"
        for key, part in (properties.items() if isinstance(properties, dict) else ())
    )
    server = [word for word in _words(spec.server) if word not in name]
    fields = (set(name), _words(spec.description), server + _words(parameters))
    weights: dict[str, float] = {}
    for words, weight in zip(fields, _WEIGHTS, strict=True):
        for word in words:
            weights[word] = weights.get(word, 0) + weight
    return weights


def _words(text: str) -> list[str]:
    return [stem for word in _WORD.findall(unicodedata.normalize("NFKC", text[:_LONGEST])) for stem in _stems(word)]


@lru_cache(maxsize=32_768)
def _stems(word: str) -> list[str]:
    if _IS_CJK.match(word):  # written without spaces, so each pair of characters is a word
        return [word[at : at + 2] for at in range(max(1, len(word) - 1))]
    parts = _CASE_CHANGE.split(word)
    folded = map(str.casefold, parts if len(parts) == 1 else [*parts, word])  # GitHub is github too
    with _stemming:
        stems: list[str] = _stemmer.stemWords([part for part in folded if part not in _STOP_WORDS])
    return stems
