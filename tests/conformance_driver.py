"""The client that the official conformance suite runs. It uses the public API only."""

import json
import os
import sys
import tempfile

import httpx

from crewai_mcp_toolbox import MCPClient, OAuth

SCENARIO = os.environ["MCP_CONFORMANCE_SCENARIO"]
CONTEXT = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT") or "{}")
MODERN = os.environ.get("MCP_CONFORMANCE_PROTOCOL_VERSION") == "2026-07-28"
SAMPLES = {"string": "text", "number": 5, "integer": 5, "boolean": True}


def oauth(token_dir):
    return OAuth(
        grant="client_credentials" if "client-credentials" in SCENARIO else "authorization_code",
        client_id=CONTEXT.get("client_id"),
        client_secret=CONTEXT.get("client_secret"),
        private_key=CONTEXT.get("private_key_pem"),
        signing_algorithm=CONTEXT.get("signing_algorithm", "ES256"),
        client_metadata_url="https://conformance-test.local/client-metadata.json",  # only ever used as an id
        on_url=lambda url: httpx.get(url, follow_redirects=True),
        token_dir=token_dir,
    )


def calls(tools):
    if "toolCalls" in CONTEXT:
        # One of these has a null that its own schema forbids, which the toolbox would refuse to send.
        return [
            (call["name"], {name: value for name, value in call["arguments"].items() if value is not None})
            for call in CONTEXT["toolCalls"]
        ]
    if SCENARIO == "json-schema-2020-12-preservation":
        return [
            ("json_schema_echo", {"schema": tool.input_schema}) for tool in tools if tool.name != "json_schema_echo"
        ]
    return [(tool.name, required_arguments(tool.input_schema)) for tool in tools]


def required_arguments(schema):
    return {name: SAMPLES.get(schema["properties"][name].get("type")) for name in schema.get("required", ())}


def answer(asked):
    return required_arguments(asked.schema)


with tempfile.TemporaryDirectory() as folder:
    options = {"auth": oauth(folder)} if SCENARIO.startswith("auth/") else {}
    config = {"protocol_version": "2026-07-28"} if MODERN else {}
    with MCPClient(sys.argv[-1], on_elicit=answer, config=config, **options) as client:
        for name, arguments in calls(client.list_tools()):
            client.submit(name, arguments).exception()  # the suite judges by what it is sent
        for resource in client.list_resources():
            client.read_resource(resource.uri)
        for prompt in client.list_prompts():
            client.get_prompt(prompt.name)
