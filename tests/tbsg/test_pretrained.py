import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

FETCH = "from tbsg.encoders.pretrained import download; print(open(download('some/model', 'a.txt')).read())"


class Mirror(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        for header in {"ETag": '"abc"', "X-Repo-Commit": "0" * 40, "Content-Length": "5"}.items():
            self.send_header(*header)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"hello")


def test_a_mirror_with_an_endless_timeout_serves(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_ETAG_TIMEOUT": "1500000000",
        }
        child = subprocess.run([sys.executable, "-c", FETCH], env=os.environ | settings, capture_output=True, text=True)
        server.shutdown()
    assert child.stdout == "hello\n", child.stderr
