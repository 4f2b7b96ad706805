"""OAuth against the SDK's authorization server. The conformance suite covers the other grants and discovery."""

import contextlib
import json
import os
import socket
import sys
import threading
import webbrowser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from crewai_mcp_toolbox import MCPClient, MCPConfigError, MCPConnectionError, MCPTimeoutError, OAuth
from crewai_mcp_toolbox.transports.oauth import authorizer
from servers.issuer import visit
from support import SERVERS, WINDOWS, Service, journal, listening, until


def sign_in(url):
    assert "code_challenge_method=S256" in url
    assert visit(url).text == "You can close this window."


@pytest.fixture(scope="module")
def protected(tmp_path_factory):
    """One server for all tests, since it takes a second to start."""
    folder = tmp_path_factory.mktemp("protected")
    with Service(sys.executable, SERVERS / "protected.py", "{port}", folder) as service:
        service.folder = folder
        yield service


@pytest.fixture
def connect(protected, own_tokens):
    (protected.folder / "journal").write_text("")
    return lambda config=None, **how: MCPClient(
        f"{protected.url}/mcp", auth=OAuth(**{"on_url": sign_in, **how}), config=config
    )


def counts(protected):
    return len(journal(protected.folder, "authorize")), len(journal(protected.folder, "refresh"))


def token_file(folder):
    (path,) = (folder / "crewai-mcp-toolbox" / "tokens").glob("*.json")
    return path


def expire(folder, **changes):
    path = token_file(folder)
    path.write_text(json.dumps({**json.loads(path.read_text()), "expires_at": 1, **changes}))


@contextlib.contextmanager
def endless(part, paths=("/mcp",), on_drip=lambda: None):
    """Refuses ``/mcp`` for want of a token. No answer ever ends, except a refusal of one of ``paths``."""
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.send_response(401 if self.path == "/mcp" else 200)
            self.end_headers()
            with contextlib.suppress(OSError):
                while self.path not in paths and not over.wait(0.01):
                    self.wfile.write(part)
                    on_drip()

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            over.set()
            server.shutdown()


def use(client):
    with client:
        assert client.call_tool("echo").text == "ok"


def test_one_sign_in_is_kept_in_a_versioned_owner_only_file(connect, protected, tmp_path, caplog):
    caplog.set_level("DEBUG")
    use(connect())
    use(connect())
    path = token_file(tmp_path)
    if not WINDOWS:  # which has no modes, and keeps the folder private to its user
        assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert counts(protected) == (1, 0) and "secret-" not in caplog.text
    saved = json.loads(path.read_text())
    assert saved["version"] == 1
    # What a version 1 file must hold; it has to stay readable.
    oldest = {key: saved[key] for key in ("version", "issuer", "token_endpoint", "client_id", "refresh_token")}
    path.write_text(json.dumps({**oldest, "access_token": "expired", "expires_at": 1}))
    use(connect())
    assert counts(protected) == (1, 1)


@pytest.mark.parametrize("content", [b"", b"\xff{", b"[]", b'{"version": 2}'])
def test_a_corrupt_file_means_signing_in_again(connect, protected, tmp_path, content):
    use(connect())
    token_file(tmp_path).write_bytes(content)
    use(connect())
    assert counts(protected) == (2, 0)


def test_a_failed_save_leaves_the_old_file_whole(connect, protected, tmp_path, monkeypatch, caplog):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    use(connect())
    expire(tmp_path)
    before = token_file(tmp_path).read_bytes()
    monkeypatch.setattr(os, "fsync", disk_full)
    use(connect())
    assert (token_file(tmp_path).read_bytes(), counts(protected)) == (before, (1, 1))
    assert "Tokens could not be saved" in caplog.text


def test_concurrent_calls_share_one_refresh_and_do_not_queue(connect, protected):
    with connect() as client, connect() as neighbour:
        slow = client.submit("echo", {"seconds": 60})
        until(lambda: journal(protected.folder, "call"))
        client.call_tool("revoke")
        assert [result.text for result in client.call_many([("echo", {})] * 5)] == ["ok"] * 5
        assert neighbour.call_tool("echo").text == "ok"  # its refresh token is spent, so it takes ours from disk
        assert counts(protected) == (1, 1) and slow.cancel()
        client.call_tool("revoke", {"refresh_too": True})
        assert client.call_tool("echo").text == "ok"
    assert (counts(protected), len(journal(protected.folder, "call"))) == ((2, 1), 8)


def test_the_persons_time_is_not_the_servers(connect, clock):
    use(connect({"worker_startup_timeout": 20}, on_url=lambda url: clock.advance(21) or sign_in(url)))


def test_a_callback_with_the_wrong_state_is_ignored_and_the_wait_has_a_limit(connect, clock):
    statuses = []

    def stray(url):
        statuses.append(visit(httpx.URL(url).params["redirect_uri"] + "?code=x&state=y").status_code)
        clock.advance(20)

    with pytest.raises(MCPConnectionError, match=r"nobody signed in within the OAuth timeout \(20 s\)"):
        connect(on_url=stray, timeout=20).start()
    assert until(lambda: statuses) == [404]


def test_with_no_browser_it_shows_the_url_or_fails_clearly(connect, monkeypatch, capsys):
    monkeypatch.setattr(webbrowser, "open", lambda url: False)
    with pytest.raises(MCPConnectionError, match=r"no browser.*on_url"):
        connect(on_url=None).start()
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with pytest.raises(MCPConnectionError, match="nobody signed in"):
        connect(on_url=None, timeout=0.3).start()
    assert "/authorize?" in capsys.readouterr().err


def test_failures_name_the_cause_and_no_secret(connect, caplog):
    client = {"grant": "client_credentials", "client_id": "me", "client_secret": "secret-of-mine"}
    with pytest.raises(MCPConnectionError, match=r"Token exchange failed \(401\)") as caught:
        connect(**client).start()
    assert "secret-" not in str(caught.value) + caplog.text
    with pytest.raises(MCPConnectionError, match="another authorization server"):
        connect(**client, issuer="http://127.0.0.1:1").start()
    with pytest.raises(MCPConfigError, match="needs client_id"):
        OAuth(grant="client_credentials")


def test_calls_that_wait_together_share_one_failed_sign_in(connect):
    urls = []
    with connect(on_url=lambda url: urls.append(url) or (len(urls) == 1 and sign_in(url)), timeout=1) as client:
        client.call_tool("revoke", {"refresh_too": True})
        assert all("nobody signed in" in str(error) for error in client.call_many([("echo", {})] * 4))
    assert len(urls) == 2


def test_close_ends_the_wait_for_a_sign_in(connect):
    urls = []
    client = connect(on_url=urls.append)
    future = client.submit("echo")
    until(lambda: urls)
    client.close()
    assert "closed" in str(future.exception(0))
    assert not listening(httpx.URL(httpx.URL(urls[0]).params["redirect_uri"]).port)


def test_a_silent_issuer_holds_a_refresh_only_until_the_timeout_or_close(connect, tmp_path):
    use(connect())
    with socket.create_server(("127.0.0.1", 0)) as silent:
        expire(tmp_path, token_endpoint=f"http://127.0.0.1:{silent.getsockname()[1]}/token")
        client = connect()
        future = client.submit("echo")
        with silent.accept()[0] as asked:
            assert asked.recv(4) == b"POST"
            client.close()
        assert "closed" in str(future.exception(0))
        with pytest.raises(MCPTimeoutError, match="worker_startup_timeout"):
            connect({"worker_startup_timeout": 0.5}).start()


@pytest.mark.parametrize(
    ("size", "seconds", "words"), [(1, 0.5, "did not finish its answer within 0.5 s"), (1 << 19, 30, "sent more than")]
)
def test_an_endless_answer_ends_a_sign_in_and_a_refresh(connect, tmp_path, monkeypatch, size, seconds, words):
    use(connect())
    monkeypatch.setattr(authorizer, "_STEP_SECONDS", seconds)
    with endless(b" " * size) as url:
        with pytest.raises(MCPConnectionError, match=f"needs authorization.*{words}") as caught:
            MCPClient(f"{url}/mcp", auth=OAuth(on_url=sign_in)).start()
        assert not caught.value.sent
        expire(tmp_path, token_endpoint=f"{url}/token")
        with pytest.raises(MCPConnectionError, match=f"could not be refreshed.*{words}"):
            connect().start()


def test_an_endless_refusal_runs_into_the_timeout(tmp_path):
    with endless(b" ", paths=()) as url, pytest.raises(MCPTimeoutError, match="worker_startup_timeout"):
        MCPClient(f"{url}/mcp", auth=OAuth(token_dir=tmp_path), config={"worker_startup_timeout": 0.5}).start()


@pytest.mark.parametrize("paths", [("/mcp",), ()], ids=["sign-in request", "refusal"])
def test_close_ends_an_endless_answer(tmp_path, paths):
    dripping = threading.Event()
    with endless(b" ", paths, dripping.set) as url:
        client = MCPClient(f"{url}/mcp", auth=OAuth(token_dir=tmp_path, on_url=sign_in))
        future = client.submit("echo")
        assert dripping.wait(10)
        client.close()
        assert "closed" in str(future.exception(0)) and not future.exception().sent
