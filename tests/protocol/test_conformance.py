"""The official conformance suite, against conformance_driver.py."""

import json
import re
import subprocess
import sys

import pytest

from support import ROOT, missing, need

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

MODERN = ("0.2.0-alpha.12", ["--spec-version", "2026-07-28"])
# For each: the suite's version, its flags, which scenarios are run, and how many there are.
SUITES = {
    "2025": ("0.1.16", [], lambda name, tags: "2025" in tags or "client-credentials" in name, 22),
    "2026": (*MODERN, lambda name, tags: "2026-07-28" in tags and not name.startswith("auth/"), 8),
    "2026-auth": (*MODERN, lambda name, tags: "2026-07-28" in tags and name.startswith("auth/"), 25),
}


@pytest.mark.parametrize("scenarios", SUITES)
def test_conformance(scenarios, tmp_path):
    def run(*argv):
        return subprocess.run(list(map(str, argv)), capture_output=True, text=True, cwd=tmp_path, timeout=300)

    version, flags, wanted, count = SUITES[scenarios]
    if int(run(need("node"), "--version").stdout[1:].split(".")[0]) < 22:
        missing("the conformance suite needs Node 22")
    run("npm", "install", "--prefix", tmp_path, f"@modelcontextprotocol/conformance@{version}").check_returncode()
    suite = tmp_path / "node_modules" / ".bin" / "conformance"
    names = [
        name
        for name, tags in re.findall(r"- (\S+) \[(.*)\]", run(suite, "list", "--client").stdout)
        if wanted(name, tags)
    ]
    assert len(names) == count
    failed = {}
    for number, name in enumerate(names):
        driver = f"{sys.executable} {ROOT / 'tests' / 'conformance_driver.py'}"
        done = run(suite, "client", "--command", driver, "--scenario", name, "-o", tmp_path / str(number), *flags)
        checks = [
            check for path in (tmp_path / str(number)).rglob("checks.json") for check in json.loads(path.read_text())
        ]
        bad = [
            (check["id"], check.get("errorMessage")) for check in checks if check["status"] in ("FAILURE", "WARNING")
        ]
        if done.returncode or bad or not any(check["status"] == "SUCCESS" for check in checks):
            failed[name] = (bad, re.findall(r"crewai_mcp_toolbox\.exceptions.*", done.stdout + done.stderr))
    assert not failed, json.dumps(failed, indent=1)
