"""A stand-in, on loopback, for the parts of GitHub's REST API that the workflows call."""

import http.server
import itertools
import json
import re
import threading
import urllib.parse

REPOSITORY = "owner/toy"
BOT = {"login": "github-actions[bot]", "type": "Bot"}
LONGEST_COMMENT = 65_536


def token(permissions):
    """It spells out what it may do."""
    return ",".join(f"{scope}:{level}" for scope, level in permissions.items()) or "none"


class Api(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pulls, self.comments, self._ids = {}, {}, itertools.count(1)
        source = {"branch": "gh-pages", "path": "/"}
        self.pages = {"build_type": "legacy", "source": source, "html_url": "https://site.invalid"}
        self.build_pages = lambda: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def propose(self, number, source, branch, sha, target="trunk"):
        head = {"repo": source, "ref": branch, "sha": sha}
        head["label"] = f"{source['owner']['login']}:{branch}"
        self.pulls[number] = {"number": number, "head": head, "base": {"ref": target}}
        self.comments.setdefault(number, [])

    def say(self, number, body, user=BOT):
        self.comments[number].append(comment := {"id": next(self._ids), "user": user, "body": body})
        return comment

    def answer(self, method, path, query, body, granted):
        needed = "pages" if path.startswith("pages") else "pull-requests"
        if not granted & {f"{needed}:write", *[f"{needed}:read"] * (method == "GET")}:
            return 403, {"message": "Resource not accessible by integration"}
        if len(body.get("body", "")) > LONGEST_COMMENT:
            return 422, {"message": "Validation Failed"}
        size, page = min(int(query.get("per_page", 30)), 100), int(query.get("page", 1))
        window = slice((page - 1) * size, page * size)
        match method, *path.split("/"):
            case "GET", "pulls":
                pulls = self.pulls.values()
                return 200, [x for x in pulls if x["head"]["label"] == query["head"]][window]
            case "GET", "issues", number, "comments":
                return 200, self.comments[int(number)][window]
            case "POST", "issues", number, "comments":
                return 201, self.say(int(number), body["body"])
            case "PATCH", "issues", "comments", id_:
                every = itertools.chain(*self.comments.values())
                (comment := next(x for x in every if x["id"] == int(id_))).update(body)
                return 200, comment
            case "GET", "pages" if self.pages:
                return 200, self.pages
            case "POST", "pages", "builds" if self.pages:
                self.build_pages()
                return 201, {"status": "queued"}
        return 404, {"message": "Not Found"}


class _Handler(http.server.BaseHTTPRequestHandler):
    def _handle(self):
        address = urllib.parse.urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        granted = set(re.split("[ ,]", self.headers.get("Authorization", "")))
        path = address.path.removeprefix(f"/repos/{REPOSITORY}/")
        query = dict(urllib.parse.parse_qsl(address.query))
        status, reply = self.server.answer(self.command, path, query, body, granted)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = do_PATCH = _handle

    def log_message(self, *_):
        pass
