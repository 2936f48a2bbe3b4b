"""A loopback HTTP server with the hub's model-info and file routes, for testing with the real client."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class MockHub(ThreadingHTTPServer):
    """Serves one repository, org/repo."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.refs = {}
        self.downloaded_files = []
        self.listing_count = 0
        self.request_count = 0
        self.is_online = True
        self.range_status = 206
        self.after_listing_hook = lambda: None

    def push_commit(self, files, revision="main"):
        """Commit `files` to `revision`, and return the commit hash."""
        commit = f"{len(self.commits) + 1:040x}"
        self.commits[commit], self.refs[revision] = files, commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.request_count += 1
        pattern = r"(?:/api/models)?/org/repo(?:/(?:revision|resolve)/([^/]+)(?:/(.+))?)?"
        if not hub.is_online:
            return self.write_response(503)
        if not (match := re.fullmatch(pattern, self.path.partition("?")[0])):
            return self.write_response(404, headers={"X-Error-Code": "RepoNotFound"})
        revision, file_name = unquote(match[1] or "main"), unquote(match[2] or "")
        commit = hub.refs.get(revision, revision)
        if commit not in hub.commits:
            return self.write_response(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if not file_name:
            hub.listing_count += 1
            hub.after_listing_hook()
            model_info = {
                "id": "org/repo",
                "sha": commit,
                "siblings": [{"rfilename": file_name} for file_name in files],
            }
            return self.write_response(200, json.dumps(model_info).encode())
        if file_name not in files:
            return self.write_response(404, headers={"X-Error-Code": "EntryNotFound"})
        headers = {
            "X-Repo-Commit": commit,
            "ETag": f'"{hashlib.sha256(file_name.encode() + files[file_name]).hexdigest()}"',
        }
        if "Range" in self.headers:
            return self.write_response(hub.range_status, files[file_name], headers)
        if self.command == "GET":
            hub.downloaded_files.append(file_name)
        return self.write_response(200, files[file_name], headers)

    do_HEAD = do_GET

    def write_response(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
