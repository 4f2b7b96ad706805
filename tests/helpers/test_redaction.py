"""Which values are secret, and that a secret stays masked however it is quoted."""

import base64
import html
import json
from urllib.parse import quote, quote_plus

import pytest

from crewai_mcp_toolbox.helpers.redaction import Redactor, argument_secrets, find_mask, secrets_in, url_secrets
from crewai_mcp_toolbox.settings import read_options

KEY = "q7Zp2LxV9rTb4WmK8sYd3NcF"
SECRETS = ["sk-plain0123456789", "p@ss w/ord+\"q'<&>\\n=", "clé-秘密-🔑-%41&amp;"]
QUOTINGS = {
    "json": lambda s: json.dumps(s)[1:-1],
    "json twice": lambda s: json.dumps(json.dumps(s)[1:-1])[1:-1],
    "php": lambda s: json.dumps(s)[1:-1].replace("/", "\\/"),
    "go": lambda s: json.dumps(s, ensure_ascii=False)[1:-1].translate({38: "\\u0026", 60: "\\u003c", 62: "\\u003e"}),
    "repr": lambda s: repr(s)[1:-1],
    "percent": quote,
    "percent twice": lambda s: quote(quote(s, safe="")),
    "form": quote_plus,
    "html": html.escape,
    "json in html": lambda s: html.escape(json.dumps(s)[1:-1]),
    "hex": lambda s: s.encode().hex(),
    "base64": lambda s: base64.b64encode(s.encode()).decode().rstrip("="),
}


@pytest.mark.parametrize("name", QUOTINGS)
def test_the_secret_goes_and_the_text_around_it_stays(name):
    for secret in SECRETS:
        around = "a\\n &lt; %20\n  [{0}] and {0}\n  \\u00e9 end"
        assert Redactor([("K", secret)])(around.format(QUOTINGS[name](secret))) == around.format("[secret:K]")


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
def test_inside_longer_base64(user, encode):
    for secret in SECRETS:
        masked = Redactor([("K", secret)])(encode(f"{user}:{secret}!".encode()).decode())
        assert "[secret:K]" in masked and len(masked) <= 21


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        *((name, "sunshine", "sunshine") for name in ("PGPASSWORD", "apiKey", "GITHUB_TOKEN_2", "MYSQL_PWD")),
        *(("SERVICE", key, key) for key in (KEY, "sk-live-0123456789abcdef", "0123456789abcdef" * 2)),
        ("OPENAI_KEY", "abc-123", "abc-123"),
        ("AWS_SECRET_ACCESS_KEY", f"/{KEY}/x", f"/{KEY}/x"),
        ("Authorization", "Bearer abcdefg", "abcdefg"),
        ("Authorization", "Basic " + base64.b64encode(b"ada:hunter22").decode(), "hunter22"),
        ("Cookie", "a=1; sid=abcdefg", "abcdefg"),
        ("DATABASE_URL", "postgres://reports:p%40ssword@db.internal/orders", "p@ssword"),
        ("DATABASE_URL", "postgres://reports:a/b#c@d!@db.internal/orders?by=a@b", "a/b#c@d!"),
        ("MYSQL_DSN", "reports:hunter22@tcp(db.internal)/orders", "hunter22"),
        ("FEED", "https://feeds.example/orders?api_key=abcdefg&format=compact", "abcdefg"),
        ("HOOK_URL", f"https://hooks.example/orders/{KEY}", KEY),
        ("CONNECTION", "Server=db.internal;Database=orders;Password=hunter22;", "hunter22"),
        ("HEADERS", '{"Authorization": "Bearer abcdefg", "X-Schema": "orders"}', "abcdefg"),
        ("login", {"user": "reports", "more": [{"password": "hunter22"}]}, "hunter22"),
        ("tokens", {"prod": "hunter22"}, "hunter22"),
        ("SIGNER", f"-----BEGIN PRIVATE KEY-----\n{KEY}\n-----END PRIVATE KEY-----", KEY),
    ],
)
def test_what_is_secret(name, value, secret):
    redact, plain = Redactor(secrets_in({name: value})), " reports orders db.internal compact"
    assert find_mask(masked := redact(secret + plain)) + plain == masked


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DB_SCHEMA", "orders"),
        ("JIRA_PROJECT_KEY", "PLAT-OPS"),
        ("AUTH", "kerberos"),
        ("AUTH_MODE", "api-key"),
        ("GIT_AUTHOR", "Ada Lovelace"),
        ("AUTH_SERVER", "auth.internal:8443"),
        ("API", "https://token.example:8443/users/ada@example.com"),
        ("key", "PLAT-17"),
        ("MAX_TOKENS", "100000"),
        ("TOKEN_URL", "https://login.example/oauth2/token"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/keys/service.json"),
        ("POSTGRES_PASSWORD", "postgres"),
        ("MODEL", "claude-3-5-sonnet-20241022"),
        ("BUCKET", "MyCompanyProduction2024"),
        ("CDN", f"{KEY.lower()}.cloudfront.net"),
        ("WORKSPACE", f"/srv/{KEY}/data"),
        ("PAGE_ID", "0123456789abcdef" * 2),
        ("TENANT", "3f2b8c1e-9d4a-4b6f-8a2e-7c5d1e0f9a3b"),
        ("Content-Type", "application/json"),
        ("WITHHELD_TOKEN", None),
    ],
)
def test_what_is_not(name, value):
    assert secrets_in({name: value}) == []


def test_a_command_line_and_an_address():
    words = ["--schema", "orders", "--token", "first-1", "--api-key=second-2", "-e", "DB_PASS=third-3", "--header"]
    found = argument_secrets([*words, "X-Api-Key: fourth-4", "--no-auth", "--verbose"])
    assert found == [("token", "first-1"), ("api-key", "second-2"), ("DB_PASS", "third-3"), ("X-Api-Key", "fourth-4")]
    uuid = "3f2b8c1e-9d4a-4b6f-8a2e-7c5d1e0f9a3b"
    assert url_secrets(f"https://mcp.example/{uuid}/customer-support/mcp?profile=default") == [("url", uuid)]


def test_secrets_that_overlap_leave_nothing():
    assert Redactor([("A", "abcdefgh"), ("B", "efghijkl")])("<abcdefghijkl>") == "<[secret:A]>"


def test_within_a_value_of_any_depth():
    value = inner = {KEY: [1, None, f"is {KEY}"]}
    for _ in range(5000):
        value = [value]
    masked = Redactor().within(value, also=[("my key", KEY)])
    assert find_mask(masked) == "[secret:my_key]" and find_mask(value) is None
    for _ in range(5000):
        (masked,) = masked
    assert masked == {"[secret:my_key]": [1, None, "is [secret:my_key]"]} and KEY in inner
    assert Redactor([("K", "not-there")]).within(value) is value


def test_only_the_latest_learned_secrets_are_kept():
    redact = Redactor([("fixed", KEY)])
    for number in range(100):
        redact.learn([("token", f"token-{number:03}")])
    assert redact(f"{KEY} token-000 token-099") == "[secret:fixed] token-000 [secret:token]"


def test_a_fingerprint_is_what_stored_checkpoints_hold():
    arguments = ["--author", "Ada Lovelace", "--key=rotates", "https://u:password@h/a-long-segment?format=compact"]
    (spec,) = read_options("server", arguments, {}).servers
    assert spec.fingerprint() == "710adfbd0c93e311"
