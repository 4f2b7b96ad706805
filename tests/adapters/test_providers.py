"""What each of CrewAI's providers is sent, read from request bodies on loopback."""

import json
import os
import re
import subprocess
import sys

import pytest
from crewai import LLM
from crewai.tools import tool

from pictures import picture, showing, times_sent
from support import ROOT, need, python_in

# These SDKs hold other packages back, so they get an environment of their own.
EXTRAS = {"gemini": "google-genai", "bedrock": "bedrock", "azure": "azure-ai-inference", "litellm": "litellm"}
PROVIDERS = ["openai", "responses", "anthropic", "ollama", *(EXTRAS if os.environ.get("ALL_PROVIDERS") else ())]

PROPERTIES = {"title": {"type": "string"}, "milestone": {"type": "integer"}, "page[size]": {"type": "integer"}}
LONG = "Opens an issue. " * 80
CREATE = {
    "name": "create",
    "description": LONG.strip(),
    "inputSchema": {"type": "object", "properties": PROPERTIES, "required": ["title"]},
}


@tool
def greet(name: str, polite: bool = True) -> str:
    """Greets."""
    return name


@pytest.fixture(params=PROVIDERS)
def provider(request):
    return request.param


@pytest.fixture
def model(provider, llm, monkeypatch):
    root = llm.url.removesuffix("/v1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", root)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setattr("conftest.FRAMEWORK_THREADS", re.compile("CrewAI|LanceDB|litellm"))  # it keeps a pool
    return {
        "openai": llm.crewai,
        "responses": lambda: llm.crewai(api="responses"),
        "anthropic": lambda: llm.crewai("anthropic/claude-sonnet-4-5"),
        "ollama": lambda: llm.crewai("ollama/qwen3-vl"),
        "litellm": lambda: llm.crewai("openai/gpt-4o", is_litellm=True),
        "azure": lambda: LLM(model="azure/gpt-4o", endpoint=root, api_key="scripted"),
        "gemini": lambda: LLM(
            model="gemini/gemini-2.5-flash", api_key="scripted", client_params={"http_options": {"base_url": root}}
        ),
        "bedrock": lambda: LLM(
            model="bedrock/anthropic.claude-sonnet-4-5-20250929-v1:0",
            aws_access_key_id="scripted",
            aws_secret_access_key="scripted",
        ),
    }[provider]()


def definitions(request):
    """Each tool by name, without the provider's wrapping."""
    found = {}
    for each in request.get("tools") or request["toolConfig"]["tools"]:
        for inner in each.get("functionDeclarations") or [each.get("function") or each.get("toolSpec") or each]:
            found[inner["name"]] = inner
    return found


def schema_of(definition):
    keys = ("parameters", "input_schema", "parameters_json_schema", "parametersJsonSchema")
    return next((definition[key] for key in keys if key in definition), None) or definition["inputSchema"]["json"]


def test_optional_stays_optional_and_other_tools_are_as_before(faulty, llm, provider, model):
    llm.crew([greet], llm=model).kickoff()
    alone = definitions(llm.requests[0])["greet"]
    llm.requests.clear()
    llm.steps = [[("create", {"title": "A", "milestone": None, "page_size": 5})], "Final Answer: done"]
    server = faulty({"tools": [CREATE]})
    with server.toolset() as tools:
        llm.crew([*tools, greet], llm=model).kickoff()
    assert server.calls() == [("create", {"title": "A", "page[size]": 5})]
    for request in [*llm.requests, *(each for each in llm.counted if "milestone" in json.dumps(each.get("tools")))]:
        ours, other = definitions(request).values()
        schema = schema_of(ours)
        assert schema["required"] == ["title"] and list(schema["properties"]) == ["title", "milestone", "page_size"]
        assert schema["properties"]["milestone"]["type"] == "integer"
        assert ours.get("strict") is (False if provider == "responses" else None)  # there, no flag means strict
        assert f"{ours['description']} {schema.get('description', '')}".strip() == CREATE["description"]
        assert (len(ours["description"]) <= 1024) == (provider == "azure")
        assert other == alone


def test_an_image_arrives_in_the_providers_own_form(faulty, llm, provider, model):
    image = picture()
    llm.steps = [[("result", showing(image)), ("echo", {})], "Final Answer: done"]
    with faulty({"tools": ["result", "echo"]}).toolset() as tools:
        llm.crew(tools, llm=model).kickoff()
    request = llm.requests[1]
    last = (request.get("messages") or request.get("input") or request["contents"])[-1]
    _, block = last.get("content") or last["parts"]
    url = f"data:image/png;base64,{image}"
    assert last["role"] == "user" and times_sent(image, request) == 1
    if provider == "bedrock":
        assert [turn["role"] for turn in request["messages"]] == ["user", "assistant"] * 2 + ["user"]
    if provider == "gemini":
        assert "image/png" in block["inlineData"].values()
    else:
        assert block == {
            "responses": {"type": "input_image", "image_url": url},
            "anthropic": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": image}},
            "bedrock": {"image": {"format": "png", "source": {"bytes": image}}},
        }.get(provider, {"type": "image_url", "image_url": {"url": url}})


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_providers_that_need_extras(tmp_path):
    uv, python = need("uv"), python_in(tmp_path / "venv")
    packages = ["-e", ROOT, f"crewai[anthropic,{','.join(EXTRAS.values())}]", "pytest", "pytest-timeout"]
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, tmp_path / "venv"], check=True)
    subprocess.run([uv, "pip", "install", "-q", "--python", python, *packages], check=True)
    words = [python, "-m", "pytest", "-q", __file__, "-k", " or ".join(EXTRAS)]
    done = subprocess.run(words, cwd=ROOT, env={**os.environ, "ALL_PROVIDERS": "1"}, capture_output=True, text=True)
    assert f"{2 * len(EXTRAS)} passed" in done.stdout, done.stdout + done.stderr
