"""A model that recites scripts, and real `bitlane serve` processes on loopback."""

import itertools
import json
import os
import re
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import anthropic
import gguf
import numpy as np
import openai
import pytest
from gguf.vocab import bytes_to_unicode

CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
# Each is a list of tokens, parted by bars. The first is the default.
SCRIPTS = {
    "greeting": "Th|ey greet.\n</th|ink>\n\n|Hello, wor|ld \xc3|\xa9!",
    "calls": (
        'Look| it up.\n</think>\n\nOne| moment.\n\n<tool|_call>\n<function=weather>\n<parameter=city>\n00|7 "|x\n</para'
        "|meter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>|\n<tool_call>\n<function=mcp__clock>\n"
        "|</function>\n</tool_call>"
    ),
    "patch": (
        "<tool_call>\n<function=apply_patch>\n<parameter=input>\n|-a\n+b\n|\n</parameter>\n</function>\n</tool_call>"
    ),
    "endless": "on and " * 100,
    "damaged": "Fine| so far",
}
TOKENS = [*(chr(byte) for byte in range(256)), *CONTROL, *"|".join(SCRIPTS.values()).split("|")]
STARTS = {name: TOKENS.index(script.split("|")[0], 259) for name, script in SCRIPTS.items()}
WIDTH, CONTEXT = 320, 2**17


def write_reciter(path):
    """Its layer does nothing, so each token alone decides the next. After a prompt, a bias can choose the script."""
    follows = np.zeros((len(TOKENS), WIDTH), np.float32)
    embedding = np.eye(len(TOKENS), WIDTH, dtype=np.float32)
    follows[list(STARTS.values()), :259] = 30
    follows[STARTS["greeting"], :259] = 50
    for name, start in STARTS.items():
        end = start + SCRIPTS[name].count("|")
        follows[[*range(start + 1, end + 1), start if name == "endless" else 258], range(start, end + 1)] = 200
    embedding[-1] = np.nan

    writer, spelling = gguf.GGUFWriter(path, "llama"), bytes_to_unicode()
    writer.add_block_count(1)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(32)
    writer.add_head_count(1)
    writer.add_key_length(32)
    writer.add_value_length(32)
    writer.add_layer_norm_rms_eps(1e-9)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(["".join(spelling[ord(byte)] for byte in token) for token in TOKENS])
    writer.add_token_types([gguf.TokenType.CONTROL if token in CONTROL else gguf.TokenType.NORMAL for token in TOKENS])
    writer.add_token_merges(["T h"])
    writer.add_eos_token_id(258)
    writer.add_chat_template(Path(__file__).with_name("template.jinja").read_text())
    zeros = dict.fromkeys(("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"), (32, WIDTH))
    zeros |= {"attn_output": (WIDTH, 32), "ffn_down": (WIDTH, 32), "attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    tensors = {f"blk.0.{name}": np.zeros(shape, np.float32) for name, shape in zeros.items()}
    tensors |= {"token_embd": embedding, "output": follows, "output_norm": np.full(WIDTH, WIDTH**-0.5, np.float32)}
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    return write_reciter(tmp_path_factory.mktemp("models") / "reciter.gguf")


@pytest.fixture(scope="session")
def script():
    """The field that chooses a script."""
    return lambda name: {"logit_bias": {STARTS[name]: 50}}


@pytest.fixture(scope="session")
def weather():
    properties = {"city": {"type": "string", "maxLength": 8}, "days": {"enum": [1, 2]}}
    parameters = {"type": "object", "properties": properties, "required": ["days"], "additionalProperties": False}
    return {"name": "weather", "description": "The forecast", "parameters": parameters}


class Answer(NamedTuple):
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class Server:
    def __init__(self, log, arguments, program, environment):
        command = [sys.executable, *program, "serve", "--port", 0, "--device", "cpu", "-t", 1, "-ub", 64, *arguments]
        inherited = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
        with log.open("w") as file:
            self.process = subprocess.Popen([*map(str, command)], stdout=file, stderr=file, env=inherited | environment)
        self.log = log

    def wait_until_listening(self):
        self.wait_for(lambda: "listening" in self.log.read_text() or self.process.poll() is not None)
        found = re.search(r"listening on (http://127.0.0.1:(\d+))", self.log.read_text())
        assert found, self.log.read_text()
        self.url, self.port = found[1], int(found[2])
        options = {"api_key": "none", "max_retries": 0, "timeout": 60}
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **options)

    def ask(self, path, body=None, headers=None, method=None):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        response = connection.getresponse()
        headers = {name.lower(): value for name, value in response.getheaders()}
        answer = Answer(response.status, headers, response.read().decode())
        connection.close()
        return answer

    def begin(self, path, body, length=None):
        """Sends a request, and returns the socket unread."""
        data, client = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", self.port), 60)
        client.sendall(
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}\r\n\r\n".encode()
        )
        client.sendall(data)
        return client

    def metric(self, name):
        found = re.search(rf"^bitlane_{re.escape(name)} (.*)$", self.ask("/metrics").text, re.MULTILINE)
        return float(found[1]) if found else 0

    def wait_for_queue(self, length):
        self.wait_for(lambda: self.metric("queued_replies") == length)

    def wait_for(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, self.log.read_text()[-2000:]
            time.sleep(0.02)


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    servers, folder, numbers = [], tmp_path_factory.mktemp("logs"), itertools.count()

    def start(*arguments, program=("-m", "bitlane"), **environment):
        servers.append(Server(folder / f"{next(numbers)}.log", arguments, program, environment))
        servers[-1].wait_until_listening()
        return servers[-1]

    yield start
    for server in servers:
        server.process.kill()
        server.process.wait()


@pytest.fixture(scope="session")
def server(serve, reciter):
    return serve("-m", reciter, "--alias", "reciter", "-c", 2048, "-np", 4, "--jinja", "-fa", "on")


@pytest.fixture(scope="session")
def random_server(serve, data):
    """A model with a recurrent state, whose every token depends on all before it."""
    return serve("-m", data / "qwen35.gguf", "-c", 512, "-np", 4)
