"""The ways in which hosted issuers bend OAuth, as their users report them. Each is a mock."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from crewai_mcp_toolbox import MCPClient, MCPConnectionError, OAuth
from servers.issuer import NO_CERTIFICATES, Issuer, visit
from support import free_port

CONFIG = {"health_check_interval": None}
OURS = {"client_id": "me", "client_secret": "secret-of-mine"}


@pytest.fixture
def issuer():
    with Issuer() as issuer:
        yield issuer


@pytest.fixture
def use(issuer, tmp_path):
    """Opens a client and makes a call. Returns the token that went with the call."""

    def use(name=None, **how):
        auth = OAuth(**{"token_dir": tmp_path, "on_url": visit, **how})
        with MCPClient(f"{issuer.url}/mcp", name=name, auth=auth, verify=NO_CERTIFICATES, config=CONFIG) as client:
            assert client.call_tool("echo").text == "ok"
        return tokens_of_calls(issuer)[-1]

    return use


def tokens_of_calls(issuer):
    return [headers["authorization"] for _, sent, headers in issuer.requests if sent.get("method") == "tools/call"]


def refresh(issuer, use, /, **how):
    """A later start refreshes the saved token, and asks nobody."""
    issuer.expired, sign_ins = True, len(issuer.asked("/authorize"))
    token = use(**how)
    assert issuer.asked("/token")[-1]["grant_type"] == "refresh_token" and len(issuer.asked("/authorize")) == sign_ins
    return token


@pytest.mark.parametrize("resource", [False, "api://ledger"])
def test_entra_refuses_the_servers_own_resource(issuer, use, resource):
    error = {"error": "invalid_target", "error_description": "AADSTS9010010: No match.\r\nTrace ID: 7"}
    issuer.refuse = lambda path, sent, _: sent.get("resource", "api://ledger") != "api://ledger" and error
    with pytest.raises(MCPConnectionError, match=r"AADSTS9010010: No match. Trace ID: 7.*OAuth\(resource=False\)"):
        use()
    issuer.requests.clear()
    use(resource=resource, scope="api://ledger/read")
    refresh(issuer, use, resource=resource, scope="api://ledger/read")
    assert [sent.get("resource", False) for sent in issuer.asked("/authorize") + issuer.asked("/token")] == [
        resource
    ] * 3
    assert issuer.asked("/token")[-1].get("scope") == (None if resource else "api://ledger/read")


def test_metadata_for_an_application_id_needs_that_resource_named(issuer, use):
    issuer.resource["resource"] = "api://ledger"
    with pytest.raises(MCPConnectionError, match=r"another resource.*api://ledger.*OAuth\(resource="):
        use(resource=False)
    use(resource="api://ledger")


@pytest.mark.parametrize("client", [{}, OURS], ids=["registered", "own client"])
@pytest.mark.parametrize(
    ("listed", "declared"),
    [("/organizations/v2.0", "/{tenantid}/v2.0"), ("/tenant-7", "")],
    ids=["Entra", "Atlassian"],
)
def test_an_issuer_that_declares_another_name_is_accepted_by_that_name(issuer, use, listed, declared, client):
    issuer.resource["authorization_servers"] = [issuer.url + listed]
    issuer.metadata["issuer"] = name = issuer.url + declared
    for how in ({}, {"issuer": issuer.url + listed}):
        with pytest.raises(MCPConnectionError, match="names another issuer") as caught:
            use(**how, **client)
        assert f"OAuth(issuer={name!r})" in str(caught.value)
    use(issuer=name, **client)
    refresh(issuer, use, issuer=name, **client)


def test_a_name_on_another_host_gets_the_secret_only_at_that_host(issuer, use):
    with Issuer() as named:
        issuer.metadata["issuer"] = named.url
        with pytest.raises(MCPConnectionError, match="another authorization server"):
            use(issuer=named.url, **OURS)
        assert issuer.asked("/token") == issuer.asked("/authorize") == []
        issuer.metadata["token_endpoint"], issuer.generation = f"{named.url}/token", 1  # as Slack's is
        use(issuer=named.url, **OURS)
        assert len(named.asked("/token")) == 1


def test_iss_is_compared_exactly(issuer, use):
    issuer.callback["iss"] = f"{issuer.url}/"
    with pytest.raises(MCPConnectionError, match="came back from another"):
        use()
    assert issuer.asked("/token") == []
    issuer.metadata["issuer"] += "/"
    use()


@pytest.mark.parametrize(
    "odd",
    [
        {"token_type": "user", "expires_in": 3599},
        {"token_type": None, "expires_in": "3599.5", "scope": ["a", "b"]},
        {"expires_in": 0},
        {"expires_in": "never"},
    ],
    ids=str,
)
def test_an_odd_token_answer_is_taken_at_a_refresh_too(issuer, use, odd):
    issuer.tokens = odd
    assert (use(), refresh(issuer, use)) == ("Bearer access-1", "Bearer access-2")


def test_slacks_token_for_a_user_may_be_nested(issuer, use):
    issuer.tokens = {"ok": True, "access_token": "", "authed_user": {"access_token": "access-1", "token_type": "user"}}
    assert use() == "Bearer access-1"


def test_a_token_that_would_split_a_header_is_refused(issuer, use):
    issuer.tokens = {"access_token": "a\r\nX-Other: b"}
    with pytest.raises(MCPConnectionError, match="Token exchange failed"):
        use()


def test_google_gives_a_refresh_token_only_when_the_url_asks(issuer, use, tmp_path):
    def only_offline(path, sent, _):
        if path == "/authorize":
            issuer.tokens = {} if sent.get("access_type") == "offline" else {"refresh_token": None}

    issuer.refuse, params = only_offline, {"access_type": "offline", "prompt": "consent&x=y"}
    file = tmp_path / "mcp.json"
    file.write_text(json.dumps({"a": {"url": f"{issuer.url}/mcp", "oauth": {"authorizeParams": params}}}))
    stored = pickle.dumps(MCPClient.from_file(file, auth=OAuth(token_dir=tmp_path, on_url=visit)))
    with pickle.loads(stored):
        (query,) = issuer.asked("/authorize")
    assert params.items() <= query.items() and {"state", "code_challenge", "resource"} <= query.keys()
    refresh(issuer, use)


@pytest.mark.parametrize(
    ("said", "offered", "needed"),
    [
        ("none", ["client_secret_basic", "client_secret_post"], "post"),
        ("none", None, "basic"),
        (None, None, "post"),
        ("client_secret_basic", ["client_secret_post"], "post"),
        ("client_secret_basic", None, "none"),
    ],
)
def test_a_registration_may_be_wrong_about_its_secret(issuer, use, said, offered, needed):
    def refuse(path, sent, headers):
        way = "basic" if "authorization" in headers else "post" if "client_secret" in sent else "none"
        return path == "/token" and way != needed and {"error": "invalid_client"}

    issuer.registration = {"client_secret": "given-secret", "token_endpoint_auth_method": said}
    issuer.metadata["token_endpoint_auth_methods_supported"], issuer.refuse = offered, refuse
    use()
    refresh(issuer, use)


def test_a_registration_is_native_and_may_promise_a_secret_that_it_does_not_give(issuer, use):
    issuer.registration = {"token_endpoint_auth_method": "client_secret_basic", "redirect_uris": []}
    issuer.refuse = lambda path, _, headers: "authorization" in headers and {"error": "invalid_client"}
    use()
    assert issuer.asked("/register")[0]["application_type"] == "native"


@pytest.mark.parametrize(
    ("path", "code", "remedy"),
    [
        ("/register", "invalid_client_metadata", "client_id="),
        ("/authorize", "invalid_scope", "scope="),
        ("/authorize", "redirect_uri_mismatch", "redirect_uri="),
        ("/token", "invalid_client", "client_id=..., client_secret="),
    ],
)
def test_an_error_quotes_the_issuer_and_names_the_argument(issuer, use, path, code, remedy):
    issuer.refuse = lambda asked, *_: asked == path and {"error": code, "error_description": "In its \x1bwords."}
    with pytest.raises(MCPConnectionError) as caught:
        use()
    assert f"'{code}: In its \\x1bwords.'" in str(caught.value) and f"OAuth({remedy}" in str(caught.value)


@pytest.mark.parametrize("client", [{}, OURS], ids=["registered", "own client"])
def test_a_quoted_error_holds_no_secret(issuer, use, client):
    def echo(path, sent, headers):
        said = [sent.get("code"), sent.get("code_verifier"), "secret-of-mine", "x" * 9000]
        return path == "/token" and {"error": "invalid_grant", "error_description": str(said)}

    issuer.callback["code"], issuer.refuse = "one-time-code", echo
    issuer.registration = {"client_secret": "secret-of-mine"}
    with pytest.raises(MCPConnectionError, match="invalid_grant") as caught:
        use(**client)
    secrets = ("one-time-code", "secret-of-mine", issuer.asked("/token")[0]["code_verifier"])
    assert not any(each in str(caught.value) for each in secrets) and len(str(caught.value)) < 700


@pytest.mark.parametrize("fixed_port", [False, True])
def test_two_entries_with_one_url_keep_their_own_accounts(issuer, use, tmp_path, fixed_port):
    issuer.keeps_tokens, accounts = True, []
    auth = OAuth(token_dir=tmp_path, on_url=visit, redirect_port=free_port() if fixed_port else 0)
    for names in (["work", "home"], ["home", "work"]):
        file = tmp_path / "mcp.jsonc"
        file.write_text(json.dumps({"mcpServers": dict.fromkeys(names, {"url": f"{issuer.url}/mcp", "oauth": True})}))  # noqa: RUF024
        with MCPClient.from_file(file, auth=auth, config=CONFIG) as client:
            client.call_tool("work_echo"), client.call_tool("home_echo")
        accounts.append(tokens_of_calls(issuer)[-2:])
    assert accounts[0] == accounts[1] and len(set(accounts[0])) == len(issuer.asked("/authorize")) == 2
    if not fixed_port:
        assert [use("work"), use("home")] == accounts[0]


def test_a_token_that_was_stored_for_the_url_serves_one_entry_and_no_second(issuer, use, tmp_path):
    issuer.keeps_tokens = True
    stored = use()  # a client with no name writes the same file as 0.2.0 did for any
    (file,) = tmp_path.glob("*.json")
    before = file.read_bytes()
    with ThreadPoolExecutor() as pool:
        list(pool.map(use, ["work", "home"]))
    tokens = [use("work"), use("home"), use()]
    assert tokens.count(stored) == 2 and len(issuer.asked("/authorize")) == 2 and file.read_bytes() == before
