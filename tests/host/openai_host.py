"""Runs one turn of the real DSH against a loopback mock of an OpenAI API.

usage: openai_host.py API HOME ID PROMPT

API is `openai-responses` or `openai-completions`. In a new session, the mock first reasons about
PROMPT and calls a tool. Prints the turn's finish reason and the last request body.
"""

import json
import sys
import tempfile
from pathlib import Path

from deepseek_harness import DeepSeekHarness
from host import build_environment, print_record
from model import RequestHandler, ScriptedModel

CALL = {"name": "bash", "arguments": json.dumps({"command": "true", "description": "run"})}


def generate_response_events(reasoning: str | None):
    text = {"type": "output_text", "text": "done", "annotations": []}
    items = [{"type": "message", "id": "msg_1", "role": "assistant", "content": [text]}]
    if reasoning:
        summary = [{"type": "summary_text", "text": reasoning}]
        items = [
            {"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": "opaque"},
            {"type": "function_call", "id": "fc_1", "call_id": "call_1", **CALL},
        ]
    yield {"type": "response.created", "response": {"id": "resp_1"}}
    for index, item in enumerate(items):
        for phase in ("added", "done"):
            yield {"type": f"response.output_item.{phase}", "output_index": index, "item": item}
    response = {"id": "resp_1", "status": "completed", "output": items}
    yield {"type": "response.completed", "response": response}


def generate_completion_chunks(reasoning: str | None):
    call = {"index": 0, "id": "call_1", "type": "function", "function": CALL}
    deltas = [{"content": "done"}]
    if reasoning:
        deltas = [{"reasoning_content": reasoning}, {"tool_calls": [call]}]
    for delta in deltas:
        yield {"id": "chat_1", "choices": [{"index": 0, "delta": delta}]}
    choice = {"index": 0, "delta": {}, "finish_reason": "tool_calls" if reasoning else "stop"}
    yield {"id": "chat_1", "choices": [choice]}


class OpenAiHandler(RequestHandler):
    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.last_request = body
        should_call_tool = body.get("tools") and "call_1" not in json.dumps(body)
        generate = generate_response_events if "input" in body else generate_completion_chunks
        events = generate(self.server.reasoning if should_call_tool else None)
        stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        self.send_body(200, "text/event-stream", stream + "data: [DONE]\n\n")


def run_turn(api: str, home: Path, session_id: str, prompt: str) -> None:
    model = ScriptedModel()
    model.RequestHandlerClass, model.reasoning = OpenAiHandler, f"THINKING {prompt}"
    provider = {
        "api": api,
        "baseURL": model.url,
        "apiKeyEnv": "DEEPSEEK_API_KEY",
        "models": [{"id": "mock-model"}],
    }
    patch = [{"id": "llm-pi-ai", "config": {"providers": {"mock": provider}}}]
    session_exists = any(home.glob(f"sessions/*/{session_id}"))
    with tempfile.TemporaryDirectory() as scratch_directory:
        patch_path = Path(scratch_directory, "provider.yml")
        patch_path.write_text(json.dumps(patch))
        with DeepSeekHarness(
            provider="mock",
            model="mock-model",
            dsh_home=str(home),
            cwd=str(home.parent),
            env=build_environment(home, model),
            patches=(str(patch_path),),
            shutdown_timeout_seconds=20,
        ) as harness:
            open_session = harness.resume_session if session_exists else harness.start_session
            result = open_session(session_id).run(prompt)
    print_record({"finish": result.finish_reason, "request": model.last_request})


if __name__ == "__main__":
    run_turn(sys.argv[1], Path(sys.argv[2]), sys.argv[3], sys.argv[4])
