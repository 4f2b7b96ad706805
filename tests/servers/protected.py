"""An MCP server with its own authorization server, both the SDK's. Usage: protected.py PORT FOLDER"""

import asyncio
import json
import secrets
import sys
import time
from pathlib import Path

import uvicorn
from mcp.server.auth.provider import AccessToken, AuthorizationCode, RefreshToken, construct_redirect_uri
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.shared.auth import OAuthToken

try:
    from mcp.server.mcpserver import MCPServer
except ImportError:  # SDK 1
    from mcp.server.fastmcp import FastMCP as MCPServer

PORT, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
BASE = f"http://127.0.0.1:{PORT}"


def note(event):
    with open(FOLDER / "journal", "a") as journal:
        journal.write(json.dumps({"event": event}) + "\n")


class Provider:
    def __init__(self):
        self.clients, self.codes, self.access, self.refresh = {}, {}, {}, {}

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        note("authorize")
        code = secrets.token_hex()
        details = params.model_dump(exclude={"state", "scopes"})
        self.codes[code] = AuthorizationCode(
            code=code, scopes=[], expires_at=time.time() + 60, client_id=client.client_id, **details
        )
        return construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state)

    async def load_authorization_code(self, client, code):
        return self.codes.pop(code, None)

    async def exchange_authorization_code(self, client, code):
        access, refresh = f"secret-{secrets.token_hex()}", f"secret-{secrets.token_hex()}"
        self.access[access] = AccessToken(token=access, client_id=client.client_id, scopes=[])
        self.refresh[refresh] = RefreshToken(token=refresh, client_id=client.client_id, scopes=[])
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600)

    async def load_refresh_token(self, client, token):
        return self.refresh.pop(token, None)  # each works once

    async def exchange_refresh_token(self, client, token, scopes):
        note("refresh")
        return await self.exchange_authorization_code(client, None)

    async def load_access_token(self, token):
        return self.access.get(token)


provider = Provider()
auth = AuthSettings(
    issuer_url=BASE,
    resource_server_url=f"{BASE}/mcp",
    client_registration_options=ClientRegistrationOptions(enabled=True),
)
server = MCPServer("protected", log_level="CRITICAL", auth=auth, auth_server_provider=provider)


@server.tool()
async def echo(seconds: float = 0) -> str:
    note("call")
    await asyncio.sleep(seconds)
    return "ok"


@server.tool()
def revoke(refresh_too: bool = False) -> str:
    provider.access.clear()
    if refresh_too:
        provider.refresh.clear()
    return "revoked"


uvicorn.run(server.streamable_http_app(), port=PORT, log_level="critical")
