"""OAuth against authorization servers as they really are, and token files that several clients share."""

import json
import subprocess
import sys

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from crewai_mcp_toolbox import MCPClient, MCPConfigError, MCPConnectionError, OAuth
from crewai_mcp_toolbox.helpers import log
from crewai_mcp_toolbox.transports.oauth import authorizer
from servers.issuer import NO_CERTIFICATES, Issuer, visit
from support import free_port, until

MACHINE = {"grant": "client_credentials", "client_id": "me", "client_secret": "secret-of-mine"}


@pytest.fixture
def issuer():
    with Issuer() as issuer:
        yield issuer


@pytest.fixture
def connect(issuer, tmp_path):
    def connect(**how):
        auth = OAuth(token_dir=tmp_path, on_url=visit, **how)
        # No pings, since one could renew the token before the request that the test waits for.
        return MCPClient(f"{issuer.url}/mcp", auth=auth, verify=NO_CERTIFICATES, config={"health_check_interval": None})

    return connect


def use(client):
    with client:
        assert client.call_tool("echo").text == "ok"


def refresh_tokens(issuer):
    return [form["refresh_token"] for form in issuer.asked("/token") if "refresh_token" in form]


@pytest.mark.parametrize("only_forms", [False, True])
def test_every_request_asks_for_json_and_says_who_asks(issuer, connect, only_forms):
    issuer.only_forms = only_forms
    use(connect())
    issuer.expired = True
    use(connect())
    ours = [headers for path, _, headers in issuer.requests if path not in ("/mcp", "/authorize")]
    assert len(ours) == 5 and refresh_tokens(issuer) == ["refresh-1"]
    assert {(each["accept"], each["user-agent"].split("/")[0]) for each in ours} == {
        ("application/json", "crewai-mcp-toolbox")
    }


@pytest.mark.parametrize("path", ["", "/", "/mcp", None], ids=["origin", "slash", "path", "no metadata"])
def test_the_resource_is_always_sent_and_unchanged(issuer, connect, path):
    issuer.resource = None if path is None else {**issuer.resource, "resource": issuer.url + path}
    use(connect())
    issuer.expired = True
    use(connect())
    sent = [fields["resource"] for fields in issuer.asked("/authorize") + issuer.asked("/token")]
    assert sent == [issuer.url + ("/mcp" if path is None else path)] * 3


def test_the_authorization_endpoint_keeps_its_query_and_a_given_redirect_uri_is_used(issuer, connect):
    issuer.metadata["authorization_endpoint"] += "?p=sign+in&tenant=a%26b"
    redirect_uri = f"http://localhost:{free_port()}/oauth/callback"
    use(connect(client_id="mine", redirect_uri=redirect_uri))
    (query,) = issuer.asked("/authorize")
    assert (query["p"], query["tenant"], query["response_type"]) == ("sign in", "a&b", "code")
    assert query["redirect_uri"] == issuer.asked("/token")[0]["redirect_uri"] == redirect_uri


def test_client_credentials_need_no_authorization_endpoint(issuer, connect):
    issuer.metadata.update(authorization_endpoint=None, token_endpoint=f"{issuer.url}/v2/token")
    issuer.moved["/v2/token"] = "/token"
    use(connect(**MACHINE))
    assert [form["grant_type"] for form in issuer.asked("/v2/token")] == ["client_credentials"]
    with pytest.raises(MCPConnectionError, match=r"no sign-in page.*client_credentials"):
        connect().start()


def test_a_secret_follows_no_redirect_to_another_origin(issuer, connect):
    with Issuer() as other, pytest.raises(MCPConnectionError, match=r"Token exchange failed \(307\)"):
        issuer.moved["/token"] = f"{other.url}/token"
        connect(**MACHINE).start()
    assert other.requests == []


def move(issuer, other):
    """The MCP server refuses its tokens, and names another issuer."""
    issuer.resource["authorization_servers"], issuer.expired = [other.url], True
    issuer.generation += 1  # so that a refresh fails too


def a_key():
    key = ec.generate_private_key(ec.SECP256R1())
    pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
    return {"grant": "client_credentials", "client_id": "me", "private_key": pem, "signing_algorithm": "ES256"}


@pytest.mark.parametrize(
    "client",
    [MACHINE, {"client_id": "me", "client_secret": "secret-of-mine"}, a_key()],
    ids=["machine", "person", "key"],
)
def test_a_secret_stays_with_its_first_issuer_within_a_run_and_in_later_ones(issuer, connect, tmp_path, client):
    with Issuer() as other, connect(**client) as running:
        move(issuer, other)
        refused = rf"names the issuer {other.url}.*belongs to {issuer.url}.*OAuth\(issuer="
        with pytest.raises(MCPConnectionError, match=refused):
            running.call_tool("echo")
        for path in tmp_path.glob("*.json"):  # as `logout` does
            path.unlink()
        for changes in ({}, {"scope": "other"}):
            with pytest.raises(MCPConnectionError, match=refused):
                connect(**client, **changes).start()
    assert other.asked("/token") == other.asked("/authorize") == []


def test_a_secret_that_two_servers_share_goes_to_one_issuer_until_another_is_named(issuer, connect, tmp_path):
    use(connect(**MACHINE))
    with Issuer() as other:
        with pytest.raises(MCPConnectionError, match="was not sent"):
            MCPClient(f"{other.url}/mcp", auth=OAuth(**MACHINE, token_dir=tmp_path)).start()
        assert other.asked("/token") == []
        use(MCPClient(f"{other.url}/mcp", auth=OAuth(**MACHINE, token_dir=tmp_path, issuer=other.url)))
        use(MCPClient(f"{other.url}/mcp", auth=OAuth(**MACHINE, token_dir=tmp_path, scope="other")))
    assert "secret-" not in "".join(path.name + path.read_text() for path in tmp_path.iterdir())


@pytest.mark.parametrize("secret", ["secret-of-mine", "secret-rotated"])
def test_a_token_file_alone_tells_the_first_issuer(issuer, connect, tmp_path, secret):
    use(connect(**MACHINE))
    (record,) = tmp_path.glob("*.issuer")
    record.unlink()  # 0.2.0 wrote none
    with Issuer() as other, pytest.raises(MCPConnectionError, match="was not sent"):
        move(issuer, other)
        connect(**{**MACHINE, "client_secret": secret}).start()
    assert other.asked("/token") == []


def test_a_secret_whose_issuer_cannot_be_recorded_needs_it_named(issuer, tmp_path):
    (tmp_path / "file").touch()
    how = {**MACHINE, "token_dir": tmp_path / "file" / "tokens"}
    with pytest.raises(MCPConnectionError, match=r"cannot record.*OAuth\(issuer="):
        MCPClient(f"{issuer.url}/mcp", auth=OAuth(**how)).start()
    assert issuer.asked("/token") == []
    use(MCPClient(f"{issuer.url}/mcp", auth=OAuth(**how, issuer=issuer.url)))


def test_a_file_cannot_send_the_programs_secret_to_another_issuer(issuer, tmp_path):
    file = tmp_path / "mcp.json"
    file.write_text(json.dumps({"a": {"url": f"{issuer.url}/mcp", "oauth": {"issuer": issuer.url}}}))
    auth = OAuth(**MACHINE, issuer="https://ours.example", token_dir=tmp_path, on_url=visit)
    use(MCPClient.from_file(file, auth=auth))
    ((form, headers),) = [(form, headers) for path, form, headers in issuer.requests if path == "/token"]
    assert "client_secret" not in form and "authorization" not in headers


def test_a_refresh_token_goes_only_to_the_issuer_that_gave_it(issuer, connect):
    use(connect())
    with Issuer() as other, pytest.raises(MCPConnectionError, match="401"):
        move(issuer, other)
        connect().start()
    assert refresh_tokens(issuer) == ["refresh-1"] and other.asked("/token") and not refresh_tokens(other)


def test_a_given_scope_is_not_widened_and_a_suggested_one_is(issuer, connect):
    issuer.needs_scope, issuer.resource["scopes_supported"] = "write", ["read"]
    with connect(scope="read") as client:
        with pytest.raises(MCPConnectionError, match=r"more than the scope 'read'.*add 'write'") as caught:
            client.call_tool("echo")
        assert (caught.value.status_code, caught.value.sent) == (403, False)
        issuer.needs_scope = None
        assert client.call_tool("echo").text == "ok"
    issuer.needs_scope = "write"
    use(connect())
    assert [query["scope"] for query in issuer.asked("/authorize")] == ["read", "read", "read write"]


def test_the_named_issuer_is_picked_from_several(issuer, connect):
    with Issuer() as other:
        issuer.resource["authorization_servers"].insert(0, other.url)
        use(connect(issuer=issuer.url))
    assert other.requests == []


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        ("metadata", {"authorization_response_iss_parameter_supported": True}, "without the iss"),
        ("callback", {"iss": "http://127.0.0.1/other"}, "came back from another authorization server"),
        ("callback", {"iss": ""}, "came back from another authorization server"),
        ("metadata", {"issuer": "http://127.0.0.1/other"}, "names another issuer"),
        ("resource", {"resource": "http://127.0.0.1/other"}, "another resource"),
    ],
)
def test_no_code_is_exchanged_where_a_name_is_wrong(issuer, connect, part, change, words):
    getattr(issuer, part).update(change)
    with pytest.raises(MCPConnectionError, match=words):
        connect().start()
    assert issuer.asked("/token") == []


def test_an_error_under_status_200_is_quoted(issuer, connect):
    issuer.callback["code"] = "wrong"
    with pytest.raises(MCPConnectionError, match=r"\(200\): 'bad_verification_code: The code is old.'"):
        connect().start()


@pytest.mark.parametrize(("methods", "warned"), [(["S256"], False), (["plain"], True), (None, True)])
def test_pkce_is_always_sent_with_a_warning_where_it_is_not_advertised(issuer, connect, caplog, methods, warned):
    issuer.metadata.update(
        code_challenge_methods_supported=methods, authorization_response_iss_parameter_supported=True
    )
    issuer.callback["iss"] = issuer.url
    use(connect())
    log.flush().result()
    assert ("does not advertise PKCE" in caplog.text, "code_verifier" in issuer.asked("/token")[0]) == (warned, True)


def test_clients_that_share_a_file_spend_each_refresh_token_once(issuer, connect, tmp_path):
    with connect() as first, connect() as second, connect() as third:
        for _ in range(3):
            issuer.expired = True
            calls = [client.submit("echo") for client in (first, second, third)]
            assert [call.result().text for call in calls] == ["ok"] * 3
    assert (refresh_tokens(issuer), len(issuer.asked("/authorize"))) == (["refresh-1", "refresh-2", "refresh-3"], 1)
    assert {path.suffix for path in tmp_path.iterdir()} <= {".json", ".lock"}


def test_a_saved_token_that_is_refused_too_is_refreshed(issuer, connect):
    with connect() as idle:
        issuer.expired = True
        use(connect())
        issuer.expired = True
        assert idle.call_tool("echo").text == "ok"
    assert (refresh_tokens(issuer), len(issuer.asked("/authorize"))) == (["refresh-1", "refresh-2"], 1)


def test_the_wait_for_anothers_refresh_ends_at_close_at_a_limit_or_with_its_token(issuer, connect, monkeypatch):
    with connect() as patient, connect() as closed, connect() as holder:
        issuer.expired = True
        issuer.answering.clear()
        holder.submit("echo")
        until(lambda: refresh_tokens(issuer))
        refused = len(issuer.asked("/mcp"))
        call, dropped = patient.submit("echo"), closed.submit("echo")
        until(lambda: len(issuer.asked("/mcp")) >= refused + 2)
        closed.close()
        assert "closed" in str(dropped.exception(0))
        monkeypatch.setattr(authorizer, "_STEP_SECONDS", 0.1)
        with pytest.raises(MCPConnectionError, match="another process has been refreshing it"):
            connect().start()
        issuer.answering.set()
        assert call.result().text == "ok"
    assert refresh_tokens(issuer) == ["refresh-1"]


@pytest.mark.slow
def test_a_killed_process_leaves_no_lock(issuer, connect, tmp_path):
    code = "import sys, crewai_mcp_toolbox as m; m.MCPClient(sys.argv[1], auth=m.OAuth(token_dir=sys.argv[2])).start()"
    with connect() as client:
        issuer.expired = True
        issuer.answering.clear()
        with subprocess.Popen([sys.executable, "-c", code, f"{issuer.url}/mcp", tmp_path]) as other:
            try:
                until(lambda: refresh_tokens(issuer), 100)  # its refresh now waits at the issuer, with the lock held
                call = client.submit("echo")
            finally:
                other.kill()
        until(lambda: len(refresh_tokens(issuer)) == 2)
        issuer.answering.set()
        assert call.result().text == "ok"


@pytest.mark.parametrize(
    "wrong",
    [
        {"redirect_uri": "https://app.example/callback"},
        {"redirect_uri": "http://localhost:99999/"},
        {"client_id": 7},
        {"resource": ""},
        {"resource": ["a"]},
        {"authorize_params": "prompt=consent"},
        {"authorize_params": {"max_age": 0}},
        {"authorize_params": {"state": "fixed"}},
        {"authorize_params": {"scope": "wider"}},
        {"client_metadata_url": "http://app.example/client.json"},
    ],
)
def test_wrong_arguments_are_named(wrong):
    with pytest.raises(MCPConfigError, match=next(iter(wrong))):
        OAuth(**wrong)
