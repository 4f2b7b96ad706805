"""Generated schemas and instances, with plain ``jsonschema`` as the oracle."""

import json
import random

import pytest
from jsonschema import Draft7Validator, Draft202012Validator

from crewai_mcp_toolbox import MCPToolInputError
from crewai_mcp_toolbox.schema import Schema, fit, strict_schema
from crewai_mcp_toolbox.schema.models import build_model

NAMES = ["a", "b", "from", "_id", "self", "model_config", "x-y", "type", "properties"]
SCALARS = [None, True, False, 0, 1, 7, -3, 2.5, 4.0, "", "a", "abc", "5", "true", "{}"]


def schema(chance, old, depth, refs):
    def sub():
        return schema(chance, old, depth - 1, refs)

    def some(**options):
        return {key: value for key, value in options.items() if chance.random() < 0.35}

    leaves = [
        lambda: {"type": "string", **some(minLength=1, maxLength=3, pattern="^(?!b)a", default=0)},
        lambda: {"type": chance.choice(["integer", "number"]), **some(minimum=0.5, exclusiveMaximum=7, multipleOf=2)},
        lambda: {"type": chance.sample(["boolean", "null", "string", "integer", "object", "array"], 2)},
        lambda: {"enum": chance.sample([*SCALARS, [1], {"a": None}], 3)},
        lambda: {"const": chance.choice(SCALARS)},
        lambda: chance.choice([True, True, {}, False]),
        lambda: {"$ref": chance.choice(refs), **some(type="string")} if refs else {},
    ]
    branches = [
        lambda: an_object(chance, sub),
        lambda: an_object(chance, sub),
        lambda: {"type": "array", "items": sub(), **some(minItems=1, uniqueItems=True, contains=sub())},
        lambda: {"type": "array", "items" if old else "prefixItems": [sub(), sub()], **some(additionalItems=False)},
        lambda: {chance.choice(["anyOf", "oneOf", "allOf"]): [sub(), sub()]},
        lambda: {"type": "object", "additionalProperties": sub(), **some(patternProperties={"^x": sub()})},
        lambda: {"if": sub(), "then": sub(), **some(**{"else": sub(), "not": sub()})},
        lambda: {**an_object(chance, sub), **some(dependencies={"a": ["b"]}, unevaluatedProperties=False)},
    ]
    return chance.choice(branches if depth and chance.random() < 0.6 else leaves)()


def an_object(chance, sub):
    names = chance.sample(NAMES, chance.randint(1, 3))
    closed = {"additionalProperties": False} if chance.random() < 0.3 else {}
    return {
        "type": "object",
        "properties": {n: sub() for n in names},
        "required": names[: chance.randint(0, 1)],
        **closed,
    }


def document(chance):
    old = chance.random() < 0.5
    refs = ["#/definitions/A", "#"]
    root = an_object(chance, lambda: schema(chance, old, 3, refs))
    root["definitions"] = {"A": an_object(chance, lambda: schema(chance, old, 1, refs))}
    if old:
        root["$schema"] = "http://json-schema.org/draft-07/schema#"
    return root, (Draft7Validator if old else Draft202012Validator)(root)


def instance(chance, node, root, depth=5):
    """A value that follows the schema loosely, so that about half are valid."""
    if not isinstance(node, dict) or not depth or chance.random() < 0.05:
        return chance.choice([*SCALARS, [], {}])
    if "$ref" in node:
        return instance(chance, root if node["$ref"] == "#" else root["definitions"]["A"], root, depth - 1)
    if options := node.get("anyOf") or node.get("oneOf") or node.get("allOf"):
        return instance(chance, chance.choice(options), root, depth)
    if "enum" in node or "const" in node:
        return chance.choice(node.get("enum") or [node.get("const")])
    kind = chance.choice(node["type"]) if isinstance(node.get("type"), list) else node.get("type")
    if kind == "object":
        parts = node.get("properties") or {"x1": node.get("additionalProperties")}
        wanted = [name for name in parts if name in node.get("required", ()) or chance.random() < 0.6]
        return {name: instance(chance, parts[name], root, depth - 1) for name in wanted}
    if kind == "array":
        items = node.get("prefixItems") or node.get("items")
        return [instance(chance, item, root, depth - 1) for item in (items if isinstance(items, list) else [items])]
    pools = {"string": ["a", "abc", "5"], "integer": [2, 4, 4.0], "number": [2, 2.5], "boolean": [True], "null": [None]}
    return chance.choice(pools.get(kind, SCALARS))


def cases(seed, count):
    chance = random.Random(seed)
    for _ in range(count):
        root, oracle = document(chance)
        values = [value for _ in range(10) if isinstance(value := instance(chance, root, root), dict)]
        yield root, oracle, values


def only_nulls_were_dropped(sent, given):
    if isinstance(given, dict) and isinstance(sent, dict):
        kept = all(only_nulls_were_dropped(sent[key], v) if key in sent else v is None for key, v in given.items())
        return kept and sent.keys() <= given.keys()
    if isinstance(given, list) and isinstance(sent, list):
        return len(sent) == len(given) and all(map(only_nulls_were_dropped, sent, given))
    return json.dumps(sent) == json.dumps(given)


@pytest.mark.parametrize(("seed", "count"), [(0, 50), pytest.param(1, 400, marks=pytest.mark.slow)])
def test_we_agree_with_jsonschema(seed, count):
    verdicts = []
    for root, oracle, values in cases(seed, count):
        ours = Schema(root)
        model = build_model("tool", ours, strict_schema, drop_nulls=True)
        shown = model.model_json_schema()
        Draft202012Validator.check_schema(shown)
        assert '"$ref"' not in json.dumps(shown) and not ours.problems
        for value in values:
            verdicts.append(valid := oracle.is_valid(value))
            sent, errors = fit(ours, value, drop_nulls=True)
            assert (not ours.errors(value)) == valid, (root, value)
            assert errors or oracle.is_valid(sent), (root, value)
            if valid:
                assert not errors and only_nulls_were_dropped(sent, value), (root, value)
                assert isinstance(model.model_validate(value), model)
            elif errors:
                with pytest.raises(ValueError, match=r"expected|no such property"):
                    model.model_validate(value)
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8


def test_valid_input_reaches_a_server_unchanged(memory):
    generated, server = list(cases(99, 25)), memory()
    for n, (root, _, _) in enumerate(generated):
        server.tool(server.handlers["echo"], name=f"t{n}", schema=root)
    with server.client() as client:
        for n, (_, oracle, values) in enumerate(generated):
            for value, result in zip(values, client.call_many([(f"t{n}", value) for value in values]), strict=True):
                assert result.text == json.dumps(value) if oracle.is_valid(value) else type(result) is MCPToolInputError
