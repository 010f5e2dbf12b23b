"""A gateway and a trainer on a tiny model, and a proxy that shows where else the agents try to go."""

import select
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.support.scripted_engine import SMOLLM2, ScriptedEngine
from tests.support.stack import Gateway, Process

CONTEXT = 65_536


@pytest.fixture(scope="module")
def stack(new_settings, tmp_path_factory):
    from transformers import AutoTokenizer

    from tests.support.tiny_models import tiny_model

    # A real tokenizer, because the prompts of coding agents would be 60,000 tokens long in bytes.
    model, tokenizer = str(tmp_path_factory.mktemp("model")), AutoTokenizer.from_pretrained(SMOLLM2)
    tokenizer.save_pretrained(model)
    tiny_model(vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=CONTEXT).save_pretrained(model)
    with ScriptedEngine(model, max_model_len=CONTEXT) as engine:
        settings = new_settings({"model": model, "engine.urls": [engine.url], "train.groups_per_step": 1})
        with Process(settings, "trainer"), Gateway(settings, engine).start() as gateway:
            yield gateway


@pytest.fixture
def proxy(stack):
    """Lets a client through to the gateway and to nothing else. `refused` holds the other hosts that were asked for."""
    gateway = urlsplit(stack.url)

    class Handler(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            if self.path != gateway.netloc:
                server.refused.add(self.path)
                return self.send_error(403)
            # qwen-code sends even loopback traffic to the proxy, whatever NO_PROXY says.
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            with socket.create_connection((gateway.hostname, gateway.port)) as upstream:
                return _relay(self.connection, upstream)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.refused, server.url = set(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def _relay(one, other):
    while True:
        for source in select.select([one, other], [], [])[0]:
            try:
                data = source.recv(65536)
                (other if source is one else one).sendall(data)
            except ConnectionError:
                return
            if not data:
                return
