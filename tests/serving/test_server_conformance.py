"""The official conformance suite's server scenarios, against the front. The server behind it has what they ask for."""

import asyncio
import json
import re
import subprocess

import pytest

from crewai_mcp_toolbox.serving import asgi_app, sdk
from fronts import BEARER, TOKEN, running
from memory import Fail
from support import missing, need

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# For each revision: the suite's release, and how many of its scenarios are run.
SUITES = {"2025-11-25": ("0.1.16", 30), "2026-07-28": ("0.2.0-alpha.12", 36)}
NOT_RUN = {
    "tools-call-sampling": "servers are not offered sampling",
    "input-required-result-basic-sampling": "the same",
    "input-required-result-capability-check": "the same",
    "input-required-result-multiple-input-requests": "servers are offered neither sampling nor roots",
    "input-required-result-basic-list-roots": "servers are not offered roots",
    "server-sse-polling": "a client that hangs up cancels its call, so there is no stream to resume",
}

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
TEXT = {"type": "text", "text": "words"}
IMAGE = {"type": "image", "data": PNG, "mimeType": "image/png"}
FILE = {"type": "resource", "resource": {"uri": "test://file", "mimeType": "text/plain", "text": "words"}}
RESULTS = {
    "test_simple_text": [TEXT],
    "test_image_content": [IMAGE],
    "test_audio_content": [{"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"}],
    "test_embedded_resource": [FILE],
    "test_multiple_content_types": [TEXT, IMAGE, FILE],
}
PROMPTS = {
    "test_simple_prompt": lambda arguments: [TEXT],
    "test_prompt_with_arguments": lambda arguments: [{"type": "text", "text": json.dumps(arguments)}],
    "test_prompt_with_embedded_resource": lambda arguments: [FILE, TEXT],
    "test_prompt_with_image": lambda arguments: [IMAGE, TEXT],
}
RESOURCES = {
    "test://static-text": {"mimeType": "text/plain", "text": "words"},
    "test://static-binary": {"mimeType": "image/png", "blob": PNG},
    "test://template/123/data": {"mimeType": "application/json", "text": '{"id": "123"}'},
}
PLAIN, TITLED = {"type": "string", "enum": ["option1", "option2"]}, [{"const": "value1", "title": "One"}]
FORMS = {
    "test_elicitation": {"username": {"type": "string"}, "email": {"type": "string"}},
    "test_elicitation_sep1034_defaults": {
        "name": {"type": "string", "default": "John Doe"},
        "age": {"type": "integer", "default": 30},
        "score": {"type": "number", "default": 95.5},
        "status": {"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        "verified": {"type": "boolean", "default": True},
    },
    "test_elicitation_sep1330_enums": {
        "untitledSingle": PLAIN,
        "titledSingle": {"type": "string", "oneOf": TITLED},
        "legacyEnum": {"type": "string", "enum": ["opt1", "opt2"], "enumNames": ["One", "Two"]},
        "untitledMulti": {"type": "array", "items": PLAIN},
        "titledMulti": {"type": "array", "items": {"anyOf": TITLED}},
    },
}
SCHEMA_2020 = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"$anchor": "addressDef", "type": "object", "properties": {"city": {"type": "string"}}}},
    "properties": {"name": {"type": "string"}, "address": {"$ref": "#/$defs/address"}},
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
    "if": {"required": ["name"]},
    "then": {"required": ["phone"]},
    "else": {"required": ["email"]},
    "additionalProperties": False,
}


def equip(server):
    def tool(name, handler, **more):
        server.tool(handler, name=name, description=name, **more)

    async def in_steps(call):
        for step in (0, 50, 100):
            if call.tool == "test_tool_with_logging":
                call.process.notify("notifications/message", {"level": "info", "data": step})
            else:
                call.progress(step, 100)
            await asyncio.sleep(0.05)
        return "done"

    async def ask(call):
        return json.dumps(await call.elicit("Fill this in.", {"type": "object", "properties": FORMS[call.tool]}))

    def read(call):
        if (uri := call.params["uri"]) not in RESOURCES:
            raise Fail("Resource not found", -32002, {"uri": uri})
        return {"contents": [{"uri": uri, **RESOURCES[uri]}]}

    def prompt(call):
        return {"messages": [{"role": "user", "content": each} for each in PROMPTS[call.tool](call.arguments)]}

    for name in RESULTS:
        tool(name, lambda call: {"content": RESULTS[call.tool]})
    for name in FORMS:
        tool(name, ask)
    tool("test_tool_with_logging", in_steps)
    tool("test_tool_with_progress", in_steps)
    tool("test_error_handling", lambda call: {"content": [TEXT], "isError": True})
    tool("json_schema_2020_12_tool", lambda call: "", schema=SCHEMA_2020)
    region = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
    tool("with_header", lambda call: "done", schema=region)
    server.greeting["capabilities"] |= {"resources": {"subscribe": True}, "prompts": {}, "completions": {}}
    server.methods |= {
        "resources/list": lambda call: {"resources": [{"uri": u, "name": u, "description": u} for u in RESOURCES]},
        "resources/read": read,
        "resources/subscribe": lambda call: {},
        "resources/unsubscribe": lambda call: {},
        "prompts/list": lambda call: {"prompts": [{"name": name, "description": name} for name in PROMPTS]},
        "prompts/get": prompt,
        "completion/complete": lambda call: {"completion": {"values": ["paris"]}},
    }
    return server


def equip_for_2026(server):
    """It speaks that revision itself, and asks its questions in results."""

    def asking(*keys, done=None):
        def handler(call):
            step = int(call.params.get("requestState", 0)) + ("inputResponses" in call.params)
            if step == len(keys):
                return done or "done"
            params = {"message": "Who?", "requestedSchema": {"type": "object", "properties": {}}}
            asked = {keys[step]: {"method": "elicitation/create", "params": params}}
            return {"resultType": "input_required", "inputRequests": asked, "requestState": str(step)}

        return handler

    def refuse(call):
        raise Fail("It needs sampling.", -32021, {"requiredCapabilities": {"sampling": {}}})

    tools = {
        "test_input_required_result_elicitation": asking("user_name"),
        "test_input_required_result_request_state": asking("confirm"),
        "test_input_required_result_tampered_state": asking("confirm"),
        "test_input_required_result_multi_round": asking("name", "color"),
        "test_streaming_elicitation": asking("name"),
        "test_missing_capability": refuse,
        "test_logging_tool": server.handlers["test_tool_with_logging"],
        "test_trigger_tool_change": lambda call: add(f"tool_{len(server.definitions)}", refuse) or "done",
        "test_trigger_prompt_change": lambda call: server.notify("notifications/prompts/list_changed") or "done",
    }

    def add(name, handler):
        server.tool(handler, name=name, description=name)

    for name, handler in tools.items():
        add(name, handler)
    plain, with_question = server.methods["prompts/get"], asking("context", done={"messages": []})
    server.methods["prompts/get"] = lambda call: (plain if call.tool in PROMPTS else with_question)(call)
    server.methods["server/discover"] = lambda call: {"supportedVersions": ["2026-07-28"], **server.greeting}
    del server.methods["resources/subscribe"]


@pytest.mark.parametrize("revision", ["2025-11-25"] if sdk.IS_SDK_1 else SUITES)
def test_server_scenarios(memory, tmp_path, revision):
    def run(*argv):
        return subprocess.run(list(map(str, argv)), capture_output=True, text=True, cwd=tmp_path, timeout=300)

    async def with_token(scope, receive, send):  # the suite cannot send one
        headers = [*scope.get("headers", ()), (b"authorization", BEARER["authorization"].encode())]
        await app({**scope, "headers": headers}, receive, send)

    if int(run(need("node"), "--version").stdout[1:].split(".")[0]) < 22:
        missing("the conformance suite needs Node 22")
    release, count = SUITES[revision]
    run(
        "npm", "install", "--prefer-offline", "--prefix", tmp_path, f"@modelcontextprotocol/conformance@{release}"
    ).check_returncode()
    suite = tmp_path / "node_modules" / ".bin" / "conformance"
    listed = re.findall(r"- (\S+) \[(.*)\]", run(suite, "list", "--server").stdout)
    names = [name for name, tags in listed if revision in tags and name not in NOT_RUN]
    server = equip(memory(default_tools=False))
    if revision == "2026-07-28":
        equip_for_2026(server)
    app, failed = asgi_app(server.client(config={"protocol_version": revision}), token=TOKEN), {}
    with running(with_token) as front:
        flags = ["--url", front.url, "--suite", "all", "--spec-version", revision, "-o", tmp_path / "out"]
        run(suite, "server", *flags)
    for name in names:
        (path,) = (tmp_path / "out").glob(f"server-{name}-2*/checks.json")
        checks = json.loads(path.read_text())
        bad = [(each["id"], each.get("errorMessage")) for each in checks if each["status"] in ("FAILURE", "WARNING")]
        if bad or not any(each["status"] == "SUCCESS" for each in checks):
            failed[name] = bad
    assert not failed, json.dumps(failed, indent=1)
    assert len(names) == count
