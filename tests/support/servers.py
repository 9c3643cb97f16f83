"""An OpenAI-style server on loopback, and a client for it."""

import base64
import io
import json
import os
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def running(command, log, **environment):
    """Starts `command` with a host and a free port, and gives its address once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command, address = [*command, "--host", "127.0.0.1", "--port", str(port)], f"http://127.0.0.1:{port}"
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | environment
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)
    try:
        deadline = time.monotonic() + 500
        while not _is_healthy(address):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield address
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)  # with its engine processes
        server.wait()


def _is_healthy(address):
    try:
        return _OPENER.open(f"{address}/health", timeout=5).status == 200
    except OSError:
        return False


def ask(address, model, image, question, **settings):
    """The server's greedy completion."""
    image.save(png := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    body = {"model": str(model), "messages": [{"role": "user", "content": content}], "temperature": 0, **settings}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{address}/v1/chat/completions", json.dumps(body).encode(), headers)
    try:
        return json.load(_OPENER.open(request, timeout=300))
    except urllib.error.HTTPError as error:
        raise AssertionError(error.read().decode()) from error


def not_letters(processor, vocabulary):
    """With these tokens banned, an answer's text spells its tokens."""
    letters = set(processor.tokenizer.convert_tokens_to_ids([chr(code) for code in range(33, 127)]))
    return [token for token in range(vocabulary) if token not in letters]
