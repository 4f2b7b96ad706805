"""The form in which optional stays optional, and what is kept from providers that would refuse it."""

import json

import pytest
from jsonschema import Draft202012Validator

from crewai_mcp_toolbox.schema import Aliases, Schema, plain_schema, strict_schema
from crewai_mcp_toolbox.schema.models import build_model

INT, TEXT, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}


def obj(required=(), /, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def shown(node, form=plain_schema, required=True, **options):
    root = form(Schema(obj("v" if required else "", v=node)), **options)
    Draft202012Validator.check_schema(json.loads(json.dumps(root, allow_nan=False)))
    return root["properties"]["v"]


def test_a_null_is_shown_only_where_it_means_something():
    maybe = {"anyOf": [TEXT, NULL]}
    assert shown(maybe) == shown(maybe, required=False) == maybe
    assert shown({**maybe, "default": None}, required=False).keys() & {"type", "anyOf", "default"} == {"type"}


@pytest.mark.parametrize("node", [{"type": "object"}, {"type": "object", "properties": {}, "additionalProperties": {}}])
def test_a_free_form_object_is_plainly_open(node):
    assert shown(node) == {"type": "object", "additionalProperties": True}


def test_a_property_says_what_it_is_for_first():
    assert list(shown({**INT, "default": 3, "description": "Rows."})) == ["description", "type", "default"]


def test_any_value_is_never_a_bare_schema():
    assert shown({}) == shown(True) == shown({"type": "array"})["items"] == {"description": "Any JSON value."}


def test_a_tool_without_arguments_invites_none():
    assert plain_schema(Schema({"type": "object"})) == {"type": "object", "properties": {}}
    assert plain_schema(Schema({"type": "object", "additionalProperties": True}))["additionalProperties"] is True


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ({**TEXT, "pattern": r"(?=a)\d"}, {**TEXT, "description": r"Matching the pattern (?=a)\d."}),
        (
            {**TEXT, "minLength": 1, "maxLength": 65536},
            {**TEXT, "minLength": 1, "description": "At most 65536 characters."},
        ),
        ({**INT, "minimum": 0, "maximum": 2**53 - 1}, {**INT, "minimum": 0}),
        ({"type": "number", "default": float("nan"), "maximum": float("inf")}, {"type": "number"}),
        ({**obj("aa", a=INT), "title": "T", "additionalProperties": False}, obj("a", a=INT)),
        ({"type": ["boolean", "string"]}, {"type": ["boolean", "string"]}),
    ],
)
def test_what_a_provider_would_refuse_is_said_in_words_or_left_out(node, expected):
    assert shown(node) == expected


@pytest.mark.parametrize(
    "node", [{"type": "array"}, {"enum": [[1]]}, {"type": "array", "items": {"$ref": "#/properties/v"}}]
)
def test_no_array_lacks_items(node):
    part = shown(node)
    while part.get("type") == "array":
        part = part["items"]
    assert "enum" not in part


@pytest.mark.parametrize("choices", [["a\nb", "c"], [f"v{n}" for n in range(1001)]])
def test_choices_that_strict_mode_refuses_are_said_in_words(choices):
    part = shown({"enum": choices}, strict_schema)
    assert "enum" not in part and json.dumps(choices[0]) in part["description"]


UNSAFE = [
    "$filter",
    "page[size]",
    "Start<",
    "Start>",
    "名前",
    "住所",
    "",
    "prénom",
    "x" * 70 + "a",
    "x" * 70 + "b",
    "a\n",
]


@pytest.mark.parametrize("form", [plain_schema, strict_schema])
def test_unsafe_names_are_shown_safe_and_restored(form):
    inner = obj(UNSAFE, **dict.fromkeys(UNSAFE, INT))
    rows = {"type": "array", "items": {"anyOf": [inner, INT]}}
    schema = Schema(obj(["$top", "filter", "rows"], filter=TEXT, rows=rows, **{"$top": INT}))
    aliases = Aliases(schema)
    root = aliases.applied(form(schema))
    row = root["properties"]["rows"]["items"]["anyOf"][0]
    safe = list(row["properties"])
    assert safe[:8] == ["filter_2", "page_size", "Start_lt", "Start_gt", "field_3", "field_2", "field", "prenom"]
    assert row["required"] == safe and len(set(safe)) == len(UNSAFE) and max(map(len, safe)) == 64
    assert row["properties"]["page_size"]["description"] == 'Stands for "page[size]".'
    given = {"top": 1, "filter": "own", "rows": [dict.fromkeys(safe, 2), 3]}
    meant = {"$top": 1, "filter": "own", "rows": [dict.fromkeys(UNSAFE, 2), 3]}
    assert aliases.restored(given) == meant == aliases.restored(meant)
    assert build_model("t", schema, form, drop_nulls=True).model_validate(given).model_dump() == meant


def test_data_is_never_renamed_or_overwritten():
    aliases = Aliases(Schema(obj(free={"type": "object"}, **{"$top": INT})))
    for arguments in ({"free": {"top": 1}}, {"top": 1, "$top": 2}):
        assert aliases.restored(arguments) == arguments
