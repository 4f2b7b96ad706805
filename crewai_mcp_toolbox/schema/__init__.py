"""All that is done with a tool's JSON Schema: judging, repairing, typing and showing. No I/O."""

from .document import Schema
from .repair import fit, meaningful_nulls
from .shown import Aliases, plain_schema, strict_schema, without_arguments
from .signatures import signatures
from .values import snapshot
from .wording import Parameter, parameters, refusal

__all__ = [
    "Aliases",
    "Parameter",
    "Schema",
    "fit",
    "meaningful_nulls",
    "parameters",
    "plain_schema",
    "refusal",
    "signatures",
    "snapshot",
    "strict_schema",
    "without_arguments",
]
