"""An RFC 3161 authority on loopback, made of `openssl ts`, with a root of its own."""

import subprocess
import threading
from collections.abc import Callable
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

CONFIG = """
[req]
distinguished_name = names
[names]
[root]
basicConstraints = critical, CA:true
keyUsage = critical, keyCertSign
[signer]
basicConstraints = critical, CA:false
keyUsage = critical, digitalSignature
extendedKeyUsage = critical, timeStamping
[tsa]
default_tsa = authority
[authority]
serial = serial
signer_cert = signer.pem
certs = root.pem
signer_key = signer.key
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha256
ess_cert_id_alg = sha256
"""


class Authority(NamedTuple):
    url: str
    root: Path


@contextmanager
def start_timestamp_authority(alter_query: Callable[[bytes], bytes] = bytes):
    """Yield an authority's `url` and the path of its `root` PEM. Both last for the block."""
    with TemporaryDirectory() as name:
        directory = Path(name)

        def run_openssl(command):
            subprocess.run(
                ["openssl", *command.split(), "-config", "config"],
                cwd=directory,
                check=True,
                capture_output=True,
            )

        def sign_query(query, _headers):
            (directory / "query").write_bytes(alter_query(query))
            run_openssl("ts -reply -queryfile query -out reply")
            return 200, (directory / "reply").read_bytes()

        (directory / "config").write_text(CONFIG)
        for role, issuer in [("root", ""), ("signer", "-CA root.pem -CAkey root.key")]:
            run_openssl(
                "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2 "
                f"-subj /CN={role} -extensions {role} -keyout {role}.key -out {role}.pem {issuer}"
            )
        with serve_replies(sign_query) as url:
            yield Authority(url, directory / "root.pem")


@contextmanager
def serve_replies(answer):
    """Yield a loopback URL that answers a POST with the (status, body) of answer(body, headers)."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            query = self.rfile.read(int(self.headers["Content-Length"]))
            status, body = answer(query, self.headers)
            self.send_response(status)
            self.send_header("Location", "/moved")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()
