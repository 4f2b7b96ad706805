"""A protected MCP server and its authorization server, in the test's process, with the quirks of real ones."""

import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx

NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading the system's would take most of each test
RESULT = {
    "protocolVersion": "2025-06-18",
    "capabilities": {"tools": {}},
    "serverInfo": {"name": "issuer", "version": "1"},
    "tools": [{"name": "echo", "inputSchema": {"type": "object"}}],
    "content": [{"type": "text", "text": "ok"}],
}


def visit(url):
    """Plays the browser."""
    return httpx.get(url, follow_redirects=True, verify=NO_CERTIFICATES)


class Issuer(ThreadingHTTPServer):
    """Tests change ``resource``, ``metadata`` (None leaves a key out) and ``callback``. Refresh tokens work once."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.resource = {"resource": f"{self.url}/mcp", "authorization_servers": [self.url]}
        self.metadata = {
            "issuer": self.url,
            "authorization_endpoint": f"{self.url}/authorize",
            "token_endpoint": f"{self.url}/token",
            "registration_endpoint": f"{self.url}/register",
            "code_challenge_methods_supported": ["S256"],
        }
        self.callback, self.moved, self.requests = {"code": "code"}, {}, []
        self.generation, self.expired, self.only_forms = 0, False, False
        self.needs_scope, self.scope = None, ""  # what a call needs, and what the last token was asked for
        self.keeps_tokens = False  # whether earlier access tokens stay valid, as those of several accounts do
        self.registration, self.tokens = {}, {}  # added to those answers
        self.refuse = lambda path, fields, headers: None  # may give an error for /register, /authorize or /token
        self.answering = threading.Event()  # cleared to hold up the token endpoint
        self.answering.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self.shutdown()
        self.server_close()

    def asked(self, path):
        """The query or form of each request to the path."""
        return [fields for where, fields, _ in self.requests if where == path]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=None, kind="application/json", **headers):
        data = b"" if body is None else (json.dumps(body) if "json" in kind else urlencode(body)).encode()
        self.send_response(status)
        for name, value in {"content-type": kind, "content-length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        issuer, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        fields = json.loads(body) if body.startswith("{") else dict(parse_qsl(body or url.query))
        issuer.requests.append((url.path, fields, self.headers))
        if url.path in issuer.moved:
            self.answer(307, location=issuer.moved[url.path])
        elif url.path == "/mcp":
            self.serve_mcp(fields)
        elif "oauth-protected-resource" in url.path and issuer.resource:
            self.answer(200, issuer.resource)
        elif "oauth-authorization-server" in url.path:
            self.answer(200, {key: value for key, value in issuer.metadata.items() if value is not None})
        elif error := issuer.refuse(url.path, fields, self.headers):
            back = f"{fields.get('redirect_uri')}?{urlencode({**error, 'state': fields.get('state')})}"
            self.answer(302, location=back) if url.path == "/authorize" else self.answer(400, error)
        elif url.path == "/register":
            self.answer(201, {**fields, "client_id": "registered", **issuer.registration})
        elif url.path == "/authorize":
            issuer.scope = fields.get("scope", "")
            back = urlencode({**issuer.callback, "state": fields["state"]})
            self.answer(302, location=f"{fields['redirect_uri']}?{back}")
        elif url.path == "/token":
            self.serve_token(fields)
        else:
            self.answer(404)

    do_POST = do_GET

    def serve_token(self, form):
        issuer = self.server
        issuer.answering.wait()
        if form["grant_type"] == "refresh_token" and form["refresh_token"] != f"refresh-{issuer.generation}":
            return self.answer(400, {"error": "invalid_grant"})
        if form.get("code") == "wrong":
            return self.answer(200, {"error": "bad_verification_code", "error_description": "The code is old."})
        issuer.generation, issuer.expired = issuer.generation + 1, False
        tokens = {f"{kind}_token": f"{kind}-{issuer.generation}" for kind in ("access", "refresh")}
        kind = "application/x-www-form-urlencoded" if issuer.only_forms else "application/json"
        self.answer(200, {**tokens, "token_type": "bearer", **issuer.tokens}, kind)

    def serve_mcp(self, message):
        needed = self.server.needs_scope
        valid = range(1 if self.server.keeps_tokens else self.server.generation, self.server.generation + 1)
        if self.server.expired or self.headers["authorization"] not in [f"Bearer access-{n}" for n in valid]:
            self.answer(401)
        elif message.get("method") == "tools/call" and needed and needed not in self.server.scope.split():
            self.answer(403, **{"www-authenticate": f'Bearer error="insufficient_scope", scope="{needed}"'})
        elif "id" in message:
            self.answer(200, {"jsonrpc": "2.0", "id": message["id"], "result": RESULT})
        else:
            self.answer(202 if message else 405)
