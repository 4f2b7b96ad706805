"""A model reads none of our secrets, writes no mask back, and clears no field by accident."""

import json

import pytest

from crewai_mcp_toolbox import MCPClient, MCPToolError, MCPToolInputError

KEY = "sk-live-4f9a8b7c6d5e4f3a2b1c"


def for_model(view, name, arguments=None):
    gateway = view.__gateway__()
    return gateway.block(gateway.call(name, arguments, for_model=True, drop_nulls=True)[1])


@pytest.fixture
def server(memory):
    server = memory()
    server.tool(lambda call: f"orders are read with {KEY}", name="quote", description=f"It uses {KEY}.")
    server.greeting["instructions"] = f"Send {KEY}."
    return server


def test_a_secret_is_masked_for_a_model_and_whole_for_a_program(server):
    with server.client(env={"API_KEY": KEY, "DB_SCHEMA": "orders"}) as client:
        assert for_model(client, "quote").text == "orders are read with [secret:API_KEY]"
        assert KEY in client.call_tool("quote").text
        assert KEY not in client.__gateway__().model_source.catalog().tools["quote"].spec.description
        assert list(client.instructions().values()) == ["Send [secret:API_KEY]."]
        with pytest.raises(MCPToolError) as raised:
            for_model(client, "fail", {"message": f"bad {KEY}"})
        assert KEY not in str(raised.value) + raised.value.result.text


def test_one_servers_secret_is_masked_in_anothers_result(server, memory):
    with MCPClient(servers={"a": server.entry, "b": {**memory().entry, "env": {"TOKEN": KEY}}}) as client:
        assert KEY not in for_model(client, "a_quote").text


def test_a_pinned_secret_is_masked_in_results_and_refusals(server):
    schema = {"type": "object", "properties": {"token": {"type": "string"}, "n": {"type": "integer"}}}
    server.tool(lambda call: json.dumps(call.arguments), name="login", schema=schema)
    with server.client(tailor={"login": {"pin": {"token": KEY}}}) as client:
        assert KEY not in for_model(client, "quote").text + for_model(client, "login").text
        with pytest.raises(MCPToolInputError) as raised:
            for_model(client, "login", {"n": "many"})
    assert KEY not in str(raised.value) and server.calls()[-1] == ("login", {"token": KEY})


def test_a_secret_is_masked_in_the_errors_of_users_callbacks(server):
    def refuse(call, proceed):
        raise MCPToolInputError(f"{KEY} is not for you")

    server.tool(lambda call: "", name="login", schema={"type": "object", "properties": {"token": {}}})
    with server.client(tailor={"login": {"pin": {"token": KEY}}}, approve=lambda call: str(call.arguments)) as client:
        for run in (
            lambda: client.call_tool("login"),
            lambda: for_model(client, "login"),
            lambda: for_model(client.select(middleware=[refuse]), "echo"),
        ):
            with pytest.raises(MCPToolError, match=r"\[secret:token\]"):
                run()


def test_the_secrets_of_many_calls_do_not_push_out_the_servers_own(server):
    with server.client(env=lambda: {"API_KEY": KEY}) as client:
        for number in range(70):
            client.call_tool("echo", headers={"Authorization": f"Bearer token-of-user-{number}"})
        assert KEY not in for_model(client, "quote").text


def test_a_mask_is_never_written_back(server):
    with server.client(env={"API_KEY": KEY}) as client, pytest.raises(MCPToolInputError, match="Nothing was sent"):
        for_model(client, "echo", {"files": [{"content": "API_KEY=[secret:API_KEY]\n"}]})
    assert not server.calls()


def test_mask_secrets_turns_it_off(server):
    with server.client(env={"API_KEY": KEY}, config={"mask_secrets": False}) as client:
        assert KEY in for_model(client, "quote").text and for_model(client, "echo", {"a": "[secret:API_KEY]"})


NULLABLE = {"type": "object", "properties": {"due": {"type": ["string", "null"]}, "title": {"type": "string"}}}


def test_a_null_that_clears_a_field_is_refused_once_and_sent_when_repeated(server):
    server.tool(lambda call: "ok", name="update", schema=NULLABLE)
    with server.client() as client:
        for _ in range(2):
            with pytest.raises(MCPToolInputError, match=r"due.*Nothing was sent.*leave it out.*repeat this call"):
                for_model(client, "update", {"due": None, "title": None})
            for_model(client, "update", {"due": None, "title": None})
    assert server.calls() == [("update", {"due": None})] * 2


def test_a_read_only_tool_is_not_asked_twice(server):
    server.tool(lambda call: "ok", name="find", schema=NULLABLE, annotations={"readOnlyHint": True})
    with server.client() as client:
        for_model(client, "find", {"due": None})
    assert server.calls() == [("find", {})]
