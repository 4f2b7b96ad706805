"""Tools as typed Python functions."""

import ast

from crewai_mcp_toolbox.schema import Schema, signatures


def obj(required=(), /, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def test_types_and_defaults():
    row = obj(["id"], id={"type": "integer", "description": "Its\nnumber."}, note={"type": ["string", "null"]})
    rows = {"type": "array", "items": row, "description": "What to add."}
    takes = obj(["rows"], rows=rows, mode={"enum": ["a", "b"], "default": "a"}, **{"from": {"type": "number"}})
    tools = [("add", Schema(takes), Schema(row)), ("ping", Schema({}), None)]
    assert signatures(tools).splitlines() == [
        """Rows = TypedDict("Rows", {'id': int, 'note': NotRequired[str | None]})""",
        "async def add(*, rows: list[Rows], mode: Literal['a', 'b'] = 'a', **more_) -> Rows: ..."
        "  # pass these as **{...}: 'from': float (optional)",
        "async def ping() -> str: ...",
    ]


def test_a_servers_words_stay_words():
    words = 'a """"\nimport os\r\\N \0 "'
    takes = obj(child={"$ref": "#"}, **{words: obj(**{words: {"description": words}})}, none=obj(x={}))
    source = ast.parse(signatures([("t", Schema(takes), None)]))
    assert {type(node) for node in source.body} == {ast.Assign, ast.AsyncFunctionDef}
