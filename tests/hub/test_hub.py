"""Runs `scenarios.py`, with the real Hub client, against a small Hub on this machine."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import yaml

REPO = r"(?P<repo>[^/]+/[^/]+)"
TOKEN = "hf_writer"  # Any token may write, and a private repository is its maker's alone.
# The rules that `huggingface_hub` documents, in `validate_repo_id`, `ModelCardData` and the methods of `HfApi`.
REPO_ID = re.compile(r"(?!.*(--|\.\.|\.git$))(\b[\w.-]+\b/)?\b[\w.-]{1,96}\b")
CARD_VALUES = {
    "base_model": REPO_ID,
    "datasets": REPO_ID,
    "language": re.compile("[a-z]{2,3}|code|multilingual"),
    "license": re.compile(r"mit|apache-2\.0|cc-by-4\.0|other"),  # some of the Hub's list
    "tags": re.compile(".+"),
}


class Refusal(Exception):
    """The status and the Hub's error code."""


def check_card(text):
    header = re.match(r"\s*---[\r\n]+(.*?)[\r\n]+---", text, re.DOTALL)
    data = (header and yaml.safe_load(header[1])) or {}
    for key, rule in CARD_VALUES.items():
        values = data.get(key, [])
        for value in values if isinstance(values, list) else [values]:
            if not (isinstance(value, str) and rule.fullmatch(value)):
                raise Refusal(400, f"{key} with value {value!r} is not valid")


class Repo:
    def __init__(self, owner):
        self.owner, self.commits, self.branches = owner, {}, {}
        self.commit("main", {})

    def commit(self, branch, files):
        sha = hashlib.sha1(f"{id(self)}/{len(self.commits)}".encode()).hexdigest()
        self.commits[sha], self.branches[branch] = files, sha
        return sha

    def at(self, revision):
        revision = unquote(revision or "main")
        sha = self.branches.get(revision, revision)
        if sha not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return sha, self.commits[sha]

    def head(self, branch):
        """What a commit builds on. Only a branch that exists takes one."""
        if unquote(branch) not in self.branches:
            raise Refusal(404, "RevisionNotFound")
        return self.at(branch)[1]


class Hub(BaseHTTPRequestHandler):
    """The routes that pushing and loading use. Every file goes inside its commit; there is no large-file storage."""

    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.extra, self.details, status, path = {}, {}, 200, urlsplit(self.path).path
        routes = {
            "/api/repos/create": self.create,
            "/api/validate-yaml": lambda: check_card(json.loads(self.body)["content"]) or {},
            rf"/api/models/{REPO}/branch/(?P<revision>.+)": self.branch,
            rf"/api/models/{REPO}/preupload/(?P<revision>.+)": self.preupload,
            rf"/api/models/{REPO}/commit/(?P<revision>.+)": self.commit,
            rf"/api/models/{REPO}/tree/(?P<revision>[^/]+)(?P<folder>/.*)?": self.tree,
            rf"/api/models/{REPO}(?:/revision/(?P<revision>.+))?": self.info,
            rf"/{REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)": self.file,
        }
        try:
            match = next(filter(None, (re.fullmatch(pattern, path) for pattern in routes)), None)
            if match is None:
                raise Refusal(404, "NoSuchRoute")
            if self.command == "POST" and "yaml" not in path and not self.headers.get("Authorization"):
                raise Refusal(401, "Unauthorized")
            content = routes[match.re.pattern](**match.groupdict())
        except Refusal as refusal:
            status, self.extra["X-Error-Code"] = refusal.args
            content = {"error": refusal.args[1], "errors": [{"message": refusal.args[1]}], **self.details}
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **self.extra}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *args):
        pass

    def find(self, name):
        repo = self.server.repos.get(name)
        if repo is None or repo.owner not in (None, self.headers.get("Authorization")):
            raise Refusal(404, "RepoNotFound")
        return repo

    def create(self):
        request = json.loads(self.body)
        name = f"{request.get('organization') or 'me'}/{request['name']}"
        self.details = {"url": f"http://{self.headers['Host']}/{name}"}
        if name in self.server.repos:
            raise Refusal(409, "RepoExists")
        is_private = request.get("visibility") == "private" or request.get("private")  # as older clients say it
        self.server.repos[name] = Repo(self.headers["Authorization"] if is_private else None)
        return self.details

    def branch(self, repo, revision):
        branches, name = self.find(repo).branches, unquote(revision)
        if name.startswith("refs/") or name in branches:
            raise Refusal(409 if name in branches else 400, "InvalidBranch")
        branches[name] = branches["main"]
        return {}

    def preupload(self, repo, revision):
        self.find(repo).head(revision)
        files = json.loads(self.body)["files"]
        return {"files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]}

    def commit(self, repo, revision):
        added = [line["value"] for line in map(json.loads, self.body.splitlines()) if line["key"] == "file"]
        added = {file["path"]: base64.b64decode(file["content"]) for file in added}
        check_card(added.get("README.md", b"").decode())
        files = self.find(repo).head(revision) | added
        if "FAIL" in files.keys() - added.keys():  # a test's way to have the Hub break down
            raise Refusal(500, "InternalError")
        sha = self.find(repo).commit(unquote(revision), files)
        return {"commitOid": sha, "commitUrl": f"http://{self.headers['Host']}/{repo}/commit/{sha}"}

    def tree(self, repo, revision, folder):
        files, prefix = self.find(repo).at(revision)[1], unquote(folder or "").lstrip("/")
        return [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in files.items()
            if name.startswith(prefix)
        ]

    def info(self, repo, revision):
        sha, files = self.find(repo).at(revision)
        return {"id": repo, "sha": sha, "siblings": [{"rfilename": name} for name in files]}

    def file(self, repo, revision, name):
        self.extra["X-Repo-Commit"], files = self.find(repo).at(revision)
        if unquote(name) not in files:
            raise Refusal(404, "EntryNotFound")
        self.extra["ETag"] = f'"{hashlib.sha1(files[unquote(name)]).hexdigest()}"'
        return files[unquote(name)]


@pytest.mark.slow
def test_the_scenarios_pass_against_a_local_hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repos = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # The client reads its endpoint once, on import, so it needs a process of its own. It gets no real token.
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not re.match("HF_|HUGGING|TRANSFORMERS_|.*_PROXY$", name, re.IGNORECASE)
        }
        ours = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        ours["HF_TOKEN"] = TOKEN
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        result = subprocess.run(
            [*command, f"--basetemp={tmp_path / 'tests'}", str(Path(__file__).with_name("scenarios.py"))],
            env={**inherited, **ours, "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            capture_output=True,
            text=True,
        )
        server.shutdown()
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"\d+ passed", result.stdout) and "team/bank" in server.repos, result.stdout
