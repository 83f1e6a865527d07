"""As much of wandb's server as its client needs to start, resume and upload a run."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    """Holds one run. Like the real one, it writes each chunk of a file at the offset given."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.paths, self.files, self.run = [], {}, None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def rows(self, name="wandb-history.jsonl"):
        return [json.loads(line) for _, line in sorted(self.files.get(name, {}).items())]

    def answer(self, query, variables):
        if "upsertBucket" in query:
            project = {"id": "p", "name": variables["project"], "entity": {"id": "e", "name": "e"}}
            self.run = self.run or {"id": "r", "name": variables["name"], "project": project}
            return {"upsertBucket": {"bucket": self.run}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/file"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        if "RunResumeStatus" in query and self.run:
            lines = list(map(json.dumps, self.rows()))
            state = {"historyLineCount": len(lines), "historyTail": json.dumps(lines[-1:])}
            state |= {"summaryMetrics": json.dumps(self.rows("wandb-summary.json")[-1])}
            state |= {"logLineCount": 0, "eventsLineCount": 0, "eventsTail": "[]", "config": "{}"}
            return {"model": {"bucket": self.run | state | {"wandbConfig": '{"t": 1}'}}}
        return {"viewer": {"id": "u", "entity": "e", "username": "u"}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, reply = self.server, {}
        server.paths.append(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        if self.path == "/graphql":
            request = json.loads(body)
            reply = {"data": server.answer(request["query"], request.get("variables"))}
        elif self.path.endswith("/file_stream"):
            for name, chunk in json.loads(body).get("files", {}).items():
                lines = enumerate(chunk["content"], chunk["offset"])
                server.files.setdefault(name, {}).update(lines)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_PUT = do_POST

    def log_message(self, *_):
        pass
