"""Other servers on loopback: a proxy with TLS in front of a gateway, and a site that is not ours."""

import contextlib
import http.client
import http.server
import ssl
import subprocess
import threading

_HOP_HEADERS = ("host", "connection", "transfer-encoding")


class _Quiet(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def _serving(handler, tls=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        server.handle_error = lambda *_: None  # a browser hangs up whenever it likes
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


@contextlib.contextmanager
def tls_proxy(folder, upstream, prefix, on_request=lambda path: None):
    """Like nginx by default, it strips the prefix and replaces the Host header. Yields the address with the prefix."""

    class Proxy(_Quiet):
        def forward(self):
            on_request(self.path)
            if not self.path.startswith(f"{prefix}/"):
                return self.send_error(404)
            headers = {name: value for name, value in self.headers.items() if name.lower() not in _HOP_HEADERS}
            with contextlib.closing(http.client.HTTPConnection(upstream.removeprefix("http://"))) as connection:
                connection.request(self.command, self.path.removeprefix(prefix), headers=headers)
                response = connection.getresponse()
                self.send_response_only(response.status)
                for name, value in response.getheaders():
                    if name.lower() not in _HOP_HEADERS:
                        self.send_header(name, value)
                self.end_headers()
                return self.wfile.write(response.read())

        do_GET = do_POST = do_DELETE = forward

    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=127.0.0.1"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with _serving(Proxy, tls) as url:
        yield f"{url}{prefix}/"


def other_site(html):
    """Serves this page, and yields its address."""

    class Site(_Quiet):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(html.encode())

    return _serving(Site)
