"""Typing, judging, repairing and showing, one kind of schema at a time."""

import json
import typing

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel

from crewai_mcp_toolbox.schema import (
    Schema,
    fit,
    meaningful_nulls,
    patterns,
    plain_schema,
    refusal,
    snapshot,
    strict_schema,
)
from crewai_mcp_toolbox.schema.models import build_model

DRAFT7 = "http://json-schema.org/draft-07/schema#"
INT, TEXT = {"type": "integer"}, {"type": "string"}


def obj(required=(), /, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def model_of(raw):
    return build_model("tool", Schema(raw), strict_schema, drop_nulls=True)


def fitted(raw, arguments, drop_nulls=True):
    schema = Schema(raw)
    value, errors = fit(schema, arguments, drop_nulls=drop_nulls)
    return refusal(schema, errors) if errors else value


def test_fields_have_real_types():
    raw = obj(
        "abcdef",
        a={"type": "array", "items": obj("n", n={**INT, "minimum": 1, "description": "How many"})},
        b={"enum": ["x", "y"]},
        c={"type": "array", "prefixItems": [INT, TEXT], "items": False},
        d={"type": "object", "additionalProperties": INT},
        e={"type": ["integer", "string"]},
        f={"allOf": [obj("p", p=INT), obj(q={"const": 1})]},
    )
    types = {name: field.annotation for name, field in model_of(raw).model_fields.items()}
    inner = typing.get_args(types["a"])[0].model_fields["n"]
    assert (inner.annotation, inner.description, inner.metadata[0].ge) == (int, "How many", 1)
    assert [types[name] for name in "bcde"] == [typing.Literal["x", "y"], tuple[int, str], dict[str, int], int | str]
    assert {name: field.is_required() for name, field in types["f"].model_fields.items()} == {"p": True, "q": False}


@pytest.mark.parametrize(
    ("ref", "rest"),
    [
        ("#/$defs/A", {"$defs": {"A": INT}}),
        ("#/definitions/A", {"$schema": DRAFT7, "definitions": {"A": INT}}),
        ("#/$defs/a~1b%20c/items", {"$defs": {"a/b c": {"items": INT}}}),
        ("#/properties/other", {}),
        ("#name", {"$defs": {"A": {"$anchor": "name", **INT}}}),
        ("#name", {"$schema": DRAFT7, "definitions": {"A": {"$id": "#name", **INT}}}),
        ("a.json", {"$id": "https://example.com/root.json", "$defs": {"A": {"$id": "a.json", **INT}}}),
    ],
)
def test_every_kind_of_local_ref(ref, rest):
    raw = {**obj("v", v={"$ref": ref, "description": "Mine"}, other=INT), **rest}
    field = model_of(raw).model_fields["v"]
    assert (field.annotation, field.description) == (int, "Mine")
    assert strict_schema(Schema(raw))["properties"]["v"] == {"type": "integer", "description": "Mine"}
    assert fitted(raw, {"v": "x"}) == 'v: expected integer, got string "x"'


@pytest.mark.parametrize("ref", ["#", "#/$defs/Node"])
def test_recursion_is_typed_and_shown_as_text_where_it_recurs(ref):
    node = obj(["name"], name=TEXT, children={"type": "array", "items": {"$ref": ref}})
    raw = {**node, "$defs": {"Node": node}}
    tree = {"name": "a", "children": [{"name": "b", "children": [{"name": "c", "children": [{"name": "d"}]}]}]}
    leaf = model_of(raw).model_validate(tree).children[0].children[0].children[0]
    assert isinstance(leaf, BaseModel) and leaf.name == "d"
    shown = json.dumps(strict_schema(Schema(raw)))
    assert "$ref" not in shown and "written as text" in shown
    assert fitted(raw, {"name": "a", "children": [json.dumps(tree["children"][0])]}) == tree


def test_any_property_name_works():
    names = "from _id self schema model_config $filter x-y x_y config Config tool_name cls copy 名前 2 __class__ from_"
    raw = obj(names.split(), **dict.fromkeys(names.split(), INT))
    values = {name: index for index, name in enumerate(names.split())}
    model = model_of(raw)
    assert [field.annotation for field in model.model_fields.values()] == [int] * len(values)
    assert model.model_validate(values).model_dump() == values == model(**values).model_dump()


@pytest.mark.parametrize(
    "broken",
    [
        {"$ref": "#/$defs/Gone"},
        {"$ref": "http://127.0.0.1:1/never-fetched.json"},
        {"type": "string", "pattern": "(?:a{1000}){1000}"},
        {"type": "text", "required": True, "minLength": "3", "enum": 4},
        {"oneOf": [{"pattern": "("}, {"pattern": "["}]},
        {"not": {"$ref": "#/$defs/Odd"}},
        "string",
    ],
)
def test_a_broken_part_warns_once_and_the_rest_is_still_judged(broken, memory, caplog):
    raw = {**obj(odd=broken, n=INT), "$defs": {"Odd": {"pattern": "["}}}
    server = memory()
    server.tool(server.handlers["echo"], name="t", schema=raw)
    with server.client() as client:
        client.restart()
        good, bad = client.call_many([("t", {"odd": "é"}), ("t", {"n": "x"})])
    assert json.loads(good.text) == {"odd": "é"} and "n: expected integer" in str(bad)
    assert model_of(raw).model_validate({"odd": "é"}).odd == "é"
    assert caplog.text.count("Ignoring part of a tool") == 1


@pytest.mark.parametrize(
    "raw", [None, [], {}, {"type": "string"}, {"properties": []}, {"$ref": "#"}, {"allOf": [False]}]
)
def test_no_root_stops_a_tool_from_loading(raw):
    assert model_of(raw).model_json_schema()["properties"] == {}


@pytest.mark.parametrize(
    "double",
    [
        lambda r: obj(a=r, b=r),
        lambda r: {"allOf": [r, r]},
        lambda r: {"anyOf": [r, r]},
        lambda r: {"anyOf": [{"items": r}, {"additionalProperties": r}]},
    ],
)
def test_references_that_multiply_out_are_cut_off(double):
    defs = {f"d{n}": double({"$ref": f"#/$defs/d{n + 1}"}) for n in range(40)}
    raw = json.loads(json.dumps({**obj(v={"$ref": "#/$defs/d0"}, n=INT), "$defs": {**defs, "d40": INT}}))
    assert len(json.dumps(model_of(raw).model_json_schema())) < 500_000
    assert len(json.dumps(plain_schema(Schema(raw)))) < 500_000
    assert "n: expected integer" in fitted(raw, {"n": "x"})
    assert fitted(raw, {"v": {"a": {}}})


@pytest.mark.parametrize(
    ("node", "given", "sent"),
    [
        (INT, "5", 5),
        ({"type": "number"}, "2.5", 2.5),
        ({"type": "boolean"}, "true", True),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": "object"}, '{"a": null}', {"a": None}),
        ({"type": "array", "items": INT}, '[1, "2"]', [1, 2]),
        ({"anyOf": [obj("a", a=INT), {"type": "null"}]}, {"a": "1"}, {"a": 1}),
        ({"type": ["integer", "string"]}, "5", "5"),
        ({"anyOf": [obj(a=INT), obj(a=TEXT)]}, {"a": "1"}, {"a": "1"}),
        ({}, '{"a": 1}', '{"a": 1}'),
        ({"type": "number"}, 3, 3),
    ],
)
def test_repairs(node, given, sent):
    assert json.dumps(fitted(obj(v=node), {"v": given})) == json.dumps({"v": sent})


@pytest.mark.parametrize(
    ("node", "given"),
    [
        (TEXT, 5),
        (INT, "05"),
        (INT, "2.5"),
        (INT, True),
        (INT, "true"),
        ({"type": "number"}, "NaN"),
        ({"type": "number"}, "1e999"),
        *(({"type": "number"}, text) for text in ("1e-400", "0.1234567890123456789", "9007199254740993.0")),
        ({"type": "object"}, '{"a": 1, "b": {"c": 1, "c": 2}}'),
        ({"type": "array"}, "[1e-9999999999999999999999]"),
        ({"type": "array"}, "[" * 100 + "]" * 100),
        ({"type": "boolean"}, "yes"),
        ({"type": "boolean"}, 1),
        ({"type": "array"}, "a"),
        ({"type": ["integer", "null"]}, "null"),
    ],
)
def test_and_no_others(node, given):
    assert fitted(obj("v", v=node), {"v": given}).startswith("v: expected")


def test_null_padding_goes_at_every_depth_and_data_stays():
    maybe = {"type": ["string", "null"]}
    either = {"oneOf": [obj(["kind"], kind={"const": k}, note=maybe) for k in "ab"]}
    raw = obj(["must"], must=maybe, may=maybe, n=INT, rows={"type": "array", "items": either}, free={"type": "object"})
    given = {"must": None, "may": None, "n": None, "rows": [{"kind": "b", "note": None}], "free": {"x": None}}
    assert fitted(raw, given) == {"must": None, "rows": [{"kind": "b"}], "free": {"x": None}}
    assert fitted(raw, given, drop_nulls=False) == {key: value for key, value in given.items() if key != "n"}


@pytest.mark.parametrize("drop_nulls", [True, False])
def test_an_empty_text_leaves_out_what_cannot_be_text(drop_nulls):
    options = {"limit": {"type": "number"}, "order": {"enum": ["asc", "desc"]}, "tags": {"type": "array"}}
    raw = obj(["query"], query=TEXT, note=TEXT, more=obj(**options), name={**TEXT, "minLength": 1}, **options)
    blank = dict.fromkeys(options, "")
    assert fitted(raw, {"query": "otters", **blank}, drop_nulls) == {"query": "otters"}
    assert fitted(raw, {"query": "", "note": "", "more": blank}, drop_nulls) == {"query": "", "note": "", "more": {}}
    assert fitted(raw, {"query": "", "name": ""}, drop_nulls).startswith("name: expected at least 1")
    assert fitted(obj("n", n=INT), {"n": ""}, drop_nulls) == 'n: expected integer, got string ""'
    assert snapshot("") == {}


@pytest.mark.parametrize("dialect", [{}, {"$schema": DRAFT7}])
@pytest.mark.parametrize("node", [TEXT, {**TEXT, "enum": ["a"]}, {"$ref": "#/$defs/T"}, {"allOf": [TEXT]}])
def test_openapis_nullable_takes_null(node, dialect):
    raw = {**dialect, **obj(v={**node, "nullable": True}, w={**node, "nullable": False}), "$defs": {"T": TEXT}}
    schema = Schema(raw)
    assert not schema.errors({"v": None}) and not schema.errors({"v": "a"})
    assert schema.errors({"v": 1}) and schema.errors({"w": None})
    assert meaningful_nulls(schema, {"v": None, "w": None}) == ["v"]
    assert {"type": "null"} in plain_schema(schema)["properties"]["v"]["anyOf"]


def test_a_root_combinator_is_shown_as_one_object():
    branches = [{**obj(name, **{name: INT}), "additionalProperties": False} for name in "ab"]
    raw = {"$schema": DRAFT7, "oneOf": branches}
    shown = strict_schema(Schema(raw))
    assert (list(shown["properties"]), shown["required"], shown.keys() & {"oneOf", "$schema"}) == (
        ["a", "b"],
        [],
        set(),
    )
    assert fitted(raw, {"a": None, "b": 2}) == {"b": 2}


def test_a_property_that_only_a_condition_declares_is_offered():
    raw = {**obj(kind=TEXT), "if": obj(["kind"], kind={"const": "n"}), "then": obj("n", n=INT)}
    assert list(model_of(raw).model_fields) == ["kind", "n"]
    assert "n: expected integer" in fitted(raw, {"kind": "n", "n": None})


def test_defaults_and_limits_are_in_the_description():
    raw = obj(
        n={**INT, "description": "Rows.", "default": 10, "maximum": 50},
        m={"type": "object", "additionalProperties": INT},
    )
    n, m = strict_schema(Schema(raw))["properties"].values()
    assert n == {"anyOf": [INT, {"type": "null"}], "description": "Rows. At most 50. Default: 10."}
    assert Draft202012Validator(m).is_valid('{"a": 1}') and "Each value is: integer" in m["description"]


def test_a_refusal_gives_the_path_the_expectation_and_the_value():
    row = {"oneOf": [obj(["kind"], kind={"const": "a"}), obj(["kind"], kind={"const": "b"}, n={**INT, "maximum": 3})]}
    raw = {**obj(rows={"type": "array", "items": row}, mode={"enum": ["x", "y"]}), "additionalProperties": False}
    assert fitted(raw, {"rows": [{"kind": "b", "n": 9}], "mode": "z", "mod": 1}).split("; ") == [
        "rows[0].n: expected at most 3, got integer 9",
        'mode: expected "x" or "y", got string "z"',
        "mod: there is no such property. Did you mean 'mode'",
    ]


def test_a_number_is_repaired_and_typed_without_changing():
    raw, large = obj(v={"type": "number"}), 2**53 + 1
    assert [fitted(raw, {"v": text})["v"] for text in ("1.10", "1E3", str(large))] == [1.1, 1000, large]
    assert model_of(raw).model_validate({"v": large}).v == large


def test_only_nulls_with_a_meaning_are_kept():
    maybe = {"type": ["string", "null"]}
    row = obj(["must"], must=maybe, clears=maybe, unset={**maybe, "default": None}, n=INT, anything={})
    schema = Schema(obj(rows={"type": "array", "items": row}))
    rows = [dict.fromkeys(row["properties"])]
    for given in ({"rows": rows}, {"rows": json.dumps(rows)}):
        assert meaningful_nulls(schema, given) == ["rows[0].clears"]
        kept, errors = fit(schema, given, drop_nulls=True, keep_meaningful=True)
        assert kept == {"rows": [{"must": None, "clears": None}]} and not errors


SLOW, HARD = "^(a|aa)+$", "a" * 80 + "!"


@pytest.mark.parametrize(
    ("node", "value"),
    [
        ({"type": "string", "pattern": SLOW}, HARD),
        ({"not": {"pattern": SLOW}}, HARD),
        ({"oneOf": [{"pattern": SLOW}, TEXT]}, HARD),
        ({"type": "array", "items": {"type": "string", "pattern": SLOW}}, [HARD] * 2000),
        ({"propertyNames": {"pattern": SLOW}}, {HARD: 1}),
        ({"type": "object", "patternProperties": {SLOW: TEXT}, "additionalProperties": False}, {HARD: 1}),
        ({"allOf": [{"patternProperties": {SLOW: TEXT}}], "unevaluatedProperties": False}, {HARD: 1}),
    ],
)
def test_a_pattern_that_takes_too_long_is_left_to_the_server_and_the_rest_is_judged(node, value, monkeypatch):
    monkeypatch.setattr(patterns, "_SECONDS", 0.01)
    raw = obj(v=node, n=INT)
    assert fitted(raw, {"v": value, "n": "5"}) == {"v": value, "n": 5}
    assert fitted(raw, {"v": value, "n": "x"}) == 'n: expected integer, got string "x"'
    assert model_of(raw).model_validate({"v": value}).v == value


def test_unicode_classes_are_judged():
    raw = obj(v={"type": "string", "pattern": r"^\p{L}+$"})
    assert fitted(raw, {"v": "é"}) == {"v": "é"} and "matching the pattern" in fitted(raw, {"v": "1"})


def test_arguments_are_repaired_down_to_the_depth_limit_and_refused_past_it():
    raw = obj(child={"anyOf": [{"$ref": "#"}, {"type": "null"}]}, n=INT)
    given, meant = {"n": "1"}, {"n": 1}
    for _ in range(99):
        given, meant = {"child": given}, {"child": meant}
    assert fitted(raw, snapshot({**given, "n": None})) == meant
    with pytest.raises(ValueError, match="nested too deeply"):
        snapshot({"child": given})


@pytest.mark.parametrize(
    "rule", [{"allOf": [obj(token=False)]}, {"allOf": [obj(token={"maxLength": 1})]}, {"not": {}}, {"maxProperties": 0}]
)
def test_a_refusal_quotes_no_pin(rule):
    schema, pins = Schema({**obj(token=TEXT), **rule}), {"token": "hunter22"}
    assert "***" in (words := refusal(schema, schema.errors(pins), pins)) and "hunter22" not in words
