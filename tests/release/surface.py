"""Lists what scripts and dashboards can depend on in a stepwatch binary, one fact a line.

With --check, it fails if a line of that file is no longer true. New lines are welcome.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PATIENCE_SECONDS = 120
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "STEPWATCH_DEVICE": "cpu", "STEPWATCH_THREADS": "1"}
# No help text lists these, so the binary must at least name them. The release's tests show what most of them do.
UNLISTED_VARIABLES = "SMILE_DECODE_PROFILE XDG_CACHE_HOME HF_ENDPOINT HF_HOME HF_HUB_CACHE HF_HUB_OFFLINE HF_TOKEN"
OBJECTIVES = "ttft<1us@99%,itl<1us@99%,tpot<1us@99%,e2e<1us@99%,step<1us@99%"
# Labels whose values describe the build or the machine.
FREE_LABELS = re.compile(r'\b(version|device|gpu_uuid)="[^"]*"')
# Objects whose keys are tokens.
TOKEN_MAPS = (".logprobs.top_logprobs[]",)

ROUTES = "/ /health /live /metrics /v1/models /v1/models/tiny /debug/steps?last=8 /debug/trace"
COMMON_FIELDS = """model max_tokens max_completion_tokens n temperature top_p top_k min_p repetition_penalty
    frequency_penalty presence_penalty logit_bias seed stop stop_token_ids include_stop_str_in_output ignore_eos
    logprobs stream stream_options priority skip_special_tokens return_token_ids"""
ANSWER = {"max_tokens": 16, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
COMPLETION = {"prompt": "Once upon a time", "logprobs": 2}
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "logprobs": True, "top_logprobs": 2}


def run(binary: Path, *arguments: str) -> str:
    return subprocess.run([binary, *arguments], env=ENVIRONMENT, check=True, stdout=subprocess.PIPE, text=True).stdout


def flags(binary: Path, command: str) -> Iterator[str]:
    """Each flag of a command with its aliases, variable, default and choices."""
    entries = re.split(r"\n +(?:-\w, )?(?=--[\w-]+(?: <[^>]+>)?(?:\n|  ))", run(binary, command, "--help"))[1:]
    for entry in entries:
        text = " ".join(entry.split())
        flag = f"flag {command} {text.split()[0]}"
        yield flag
        for variable in re.findall(r"\[env: (\w+)", text):
            yield f"{flag} variable {variable}"
        for default in re.findall(r"\[default: ([^ \]]+)\]", text):
            yield f"{flag} default {default}"
        for aliases in re.findall(r"\[alias(?:es)?: ([^\]]+)\]", text):
            yield from (f"{flag} alias {alias}" for alias in aliases.split(", "))
        for choices in re.findall(r"\[possible values: ([^\]]+)\]", text):
            yield from (f"{flag} choice {choice}" for choice in choices.split(", "))


def keys(value: object, path: str) -> Iterator[str]:
    """The path of each key in some JSON, and the type of each leaf that is not null."""
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from keys(item, f"{path}.*" if path.endswith(TOKEN_MAPS) else f"{path}.{key}")
    else:
        yield f"json {path}"
        if value is not None:
            yield f"json {path} {type(value).__name__}"


def series(exposition: str) -> Iterator[str]:
    """Each family's type, series and bucket bounds."""
    for line in exposition.splitlines():
        if line.startswith("# TYPE "):
            yield f"metric {line.removeprefix('# TYPE ')}"
        elif line and not line.startswith("#"):
            sample = FREE_LABELS.sub(r"\1", line.rpartition(" ")[0])
            bucket = re.match(r'(\S+)_bucket\{.*\ble="([^"]+)"', sample)
            yield f"bucket {bucket[1]} {float(bucket[2])}" if bucket else f"series {sample}"


class Client:
    def __init__(self, url: str) -> None:
        self.url = url
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def send(self, path: str, body: object = None) -> tuple[int, str, str]:
        """The status, media type and text of the answer to a GET, or to a POST of `body`."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        try:
            response = self.opener.open(request, timeout=PATIENCE_SECONDS)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            return response.status, response.headers.get_content_type(), response.read().decode()

    def route(self, path: str, body: object = None) -> Iterator[str]:
        """How a route answers, and the keys of its JSON."""
        status, media_type, text = self.send(path, body)
        yield f"route {'GET' if body is None else 'POST'} {path} {status} {media_type}"
        if media_type == "application/json":
            yield from keys(json.loads(text), f"{path} ")
        elif media_type == "text/event-stream":
            for chunk in re.findall(r"^data: (\{.*)$", text, re.MULTILINE):
                yield from keys(json.loads(chunk), f"{path} chunk")

    def fields(self, path: str, body: dict[str, object], names: str) -> Iterator[str]:
        """The request fields that are read. Unknown ones are ignored, so a refusal shows that a field is known."""
        for name in names.split():
            status, _, text = self.send(path, {**body, "max_tokens": 1, name: [[{}]]})
            if status == 400 and (json.loads(text)["error"]["param"] or "").startswith(name):
                yield f"field {path} {name}"


@contextmanager
def serving(binary: Path, model: Path) -> Iterator[Client]:
    """A server with every optional series on, and a slow rank for it to report."""
    command = [str(binary), "serve", "--model", str(model), "--served-model-name", "tiny", "--port", "0", "--tp", "2"]
    command += ["--vllm-metrics", "--slo", OBJECTIVES, "--inject", "slow,rank=1,phase=mlp,us=2000"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, env=ENVIRONMENT, stderr=log) as server:
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while True:
                written = Path(log.name).read_text()
                url = re.search(r"listening on (http://\S+)\s", written)
                if url and Client(url[1]).send("/health")[0] == 200:
                    break
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"the server did not become ready:\n{written}")
                time.sleep(0.05)
            yield Client(url[1])
        finally:
            server.kill()


def surface(binary: Path, model: Path) -> Iterator[str]:
    for command in ["serve", "generate", "bench"]:
        yield from flags(binary, command)
    code = binary.read_bytes()
    yield from (f"variable {name}" for name in UNLISTED_VARIABLES.split() if name.encode() in code)
    bench = run(binary, "bench", "--model", str(model), "--json", "--batch=1", "--prompt-len=4", "--steps=4")
    yield from keys(json.loads(bench), "bench ")

    with serving(binary, model) as client:
        yield from series(client.send("/metrics")[2])
        for path, body, own_fields in [
            ("/v1/completions", COMPLETION, "prompt"),
            ("/v1/chat/completions", CHAT, "messages top_logprobs chat_template_kwargs add_generation_prompt"),
        ]:
            yield from client.route(path, {**body, **ANSWER})
            yield from client.route(path, {**body, **ANSWER, **STREAM})
            yield from client.route(path, {**body, "model": "another"})
            yield from client.fields(path, body, f"{COMMON_FIELDS} {own_fields}")
        for path in ROUTES.split():
            yield from client.route(path)
        # The overview's keys follow the page, and are documented as free to change.
        yield next(client.route("/debug/overview"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--check", type=Path, metavar="LIST")
    arguments = parser.parse_args()

    found = set(surface(arguments.binary, arguments.model))
    if arguments.check is None:
        # A key that was seen with a type needs no line without one.
        print("\n".join(sorted(found - {line.rpartition(" ")[0] for line in found if line.startswith("json ")})))
        return
    released = arguments.check.read_text().splitlines()
    missing = [line for line in released if line not in found]
    for line in missing:
        print(f"gone since the release: {line}")
    print(f"surface: {len(released) - len(missing)} passed, {len(missing)} failed")
    sys.exit(bool(missing))


if __name__ == "__main__":
    main()
