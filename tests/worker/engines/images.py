"""Plain images, and a server on loopback that gives them out late or not at all."""

import base64
import contextlib
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def png(colour, side=64):
    from PIL import Image

    file = io.BytesIO()
    Image.new("RGB", (side, side), colour).save(file, "PNG")
    return file.getvalue()


def data_url(colour, side=64):
    return f"data:image/png;base64,{base64.b64encode(png(colour, side)).decode()}"


class ImageServer(ThreadingHTTPServer):
    """`/N` is an image whose colour is the number N. `/held/N` waits for `release`, and any other path is a 404."""

    request_queue_size = 1024
    daemon_threads = False  # so that closing waits for them

    def __init__(self, delay_s=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.delay_s = delay_s
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.paths = []  # that were asked for
        self.release = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.release.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.server.release.wait(None if self.path.startswith("/held/") else self.server.delay_s)
        name = self.path.rpartition("/")[2]
        with contextlib.suppress(ConnectionError):  # the engine may have given up
            self.send_response(200 if name.isdigit() else 404)
            self.end_headers()
            self.wfile.write(png(int(name)) if name.isdigit() else b"")

    def log_message(self, *_):
        pass
