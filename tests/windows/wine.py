"""Runs Windows programs, and the web host of the Windows DSH, in a Wine prefix of their own."""

import json
import os
import re
import socket
import subprocess
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any, Self

from model import PROMPT_PREFIX, ScriptedModel

TESTS_DIRECTORY = Path(__file__).resolve().parent.parent
CACHE_DIRECTORY = Path(os.environ["DSH_TEST_CACHE"]).resolve()
DRIVE_C = CACHE_DIRECTORY / "prefix/drive_c"
USER_DIRECTORY = DRIVE_C / "users/x"
HOME = USER_DIRECTORY / ".dsh"
PROJECT_DIRECTORY = USER_DIRECTORY / "我的 项目 É"
STARTUP_TIMEOUT_SECONDS = 180
# The environment has neither HOME nor DSH_HOME, so both programs must use the default home.
WINE_ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "USER": USER_DIRECTORY.name,
    "LC_ALL": "C.UTF-8",
    "WINEPREFIX": str(DRIVE_C.parent),
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=",
}


class HostError(Exception):
    """DSH did not start, or rejected a request."""


def to_windows_path(path: Path) -> str:
    drive, root = ("C:/", DRIVE_C) if path.is_relative_to(DRIVE_C) else ("Z:/", "/")
    return str(PureWindowsPath(drive, path.relative_to(root)))


def start_program(
    *arguments: object, env: dict[str, str] | None = None, **options: Any
) -> subprocess.Popen[str]:
    """Starts a Windows program in a new process group. Converts each `Path` in `arguments`."""
    words = [to_windows_path(it) if isinstance(it, Path) else str(it) for it in arguments]
    defaults = {"cwd": PROJECT_DIRECTORY, "stdin": subprocess.DEVNULL}
    return subprocess.Popen(
        [os.environ.get("WINE", "wine"), *words],
        env=WINE_ENVIRONMENT | (env or {}),
        text=True,
        start_new_session=True,
        **defaults | options,
    )


@contextmanager
def start_wine() -> Iterator[None]:
    """Creates the prefix, and keeps its services running so that they inherit no test's pipes."""
    PROJECT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with start_program("cmd", **pipes) as shell:
        shell.stdout.buffer.read(1)
        yield
        shell.stdin.close()
        shell.wait()


class WebHost:
    """`dsh web` with the scripted model. On exit it is killed, so it cannot clean up."""

    def __init__(self, **env: str) -> None:
        self.model, self.token = ScriptedModel(), uuid.uuid4().hex
        patch_path, output_path = USER_DIRECTORY / "patch.yml", USER_DIRECTORY / "host.log"
        plugin_path = to_windows_path(TESTS_DIRECTORY / "windows/evaluator.mjs")
        patch_path.write_text(json.dumps([{"insert": [{"id": "evaluator", "name": plugin_path}]}]))
        env |= {
            "DEEPSEEK_BASE_URL": self.model.url,
            "DEEPSEEK_API_KEY": "scripted",
            "DSH_PERMISSION_MODE": "danger-full-access",
            "DSH_TELEMETRY_MODE": "DISABLED",
            "DSH_TELEMETRY_OTLP_URL": self.model.url,
            "DSH_TEST_TOKEN": self.token,
        }
        # Node cannot write to a Unix pipe under Wine.
        with output_path.open("w") as output:
            self.process = start_program(
                next(CACHE_DIRECTORY.glob("deepseek_harness_runtime/runtime/*-x64.exe")),
                *("web", "--patch", TESTS_DIRECTORY / "host/web-fix.yml", "--patch", patch_path),
                *("--no-open", "--host", "127.0.0.1", "--port", 0),
                env=env,
                stdout=output,
                stderr=output,
            )
        url = self.wait_for_output(output_path, r"dsh web: (http\S+)\s")
        self.evaluator_port = int(self.wait_for_output(output_path, r"evaluator port: (\d+)\s"))
        self.origin = url.split("/?")[0]
        self.opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
        )
        self.opener.open(url).read()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def wait_for_output(self, output_path: Path, pattern: str) -> str:
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while not (match := re.search(pattern, output_path.read_text())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                raise HostError(f"DSH did not print {pattern!r}: {output_path.read_text()}")
            time.sleep(0.05)
        return match[1]

    def send_request(self, path: str, **body: object) -> dict[str, Any]:
        """Sends a POST request with `body`, or without one a GET request."""
        data = json.dumps(body).encode() if body else None
        headers = {"content-type": "application/json"}
        try:
            return json.load(
                self.opener.open(urllib.request.Request(self.origin + path, data, headers))
            )
        except urllib.error.HTTPError as error:
            return json.load(error)

    def call_method(self, method: str, **request: object) -> Any:
        payload = {"args": {"request": request}}
        result = self.send_request(
            f"/api/{method}", type="client-request", rpcId="test", method=method, payload=payload
        )["result"]
        if not result["ok"]:
            raise HostError(json.dumps(result["error"]))
        return result.get("value")

    def evaluate_script(self, body: str, argument: object = None) -> Any:
        with socket.create_connection(("127.0.0.1", self.evaluator_port)) as connection:
            connection.sendall(json.dumps([self.token, body, argument]).encode() + b"\n")
            response = json.load(connection.makefile(encoding="utf-8"))
        if "error" in response:
            raise HostError(response["error"])
        return response["value"]

    def create_session(self, session_id: str, *prompts: str) -> None:
        result = self.call_method("workspace/create", path=to_windows_path(PROJECT_DIRECTORY))
        workspace_id = result["workspace"]["workspaceId"]
        self.call_method("session/create", workspaceId=workspace_id, sessionId=session_id)
        for prompt in prompts:
            self.send_prompt(session_id, prompt)

    def send_prompt(self, session_id: str, prompt: str) -> None:
        """Returns after every agent has been idle for three polls, and its log is flushed."""
        content = [{"type": "text", "text": PROMPT_PREFIX + prompt}]
        request = {"requestId": str(uuid.uuid4()), "mode": "queue", "content": content}
        self.call_method("session/prompt", sessionId=session_id, **request)
        self.evaluate_script("""
            for (let idleCount = 0; idleCount < 3; idleCount++) {
              await new Promise((resolve) => setTimeout(resolve, 80));
              for (const agent of ctx.agents.list()) {
                if (agent.status !== "idle") idleCount = 0;
                await agent.whenIdle();
              }
            }
            for (const agent of ctx.agents.list()) await ctx.sessions.flush(agent.session);""")
