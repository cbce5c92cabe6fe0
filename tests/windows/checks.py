"""Tests the Windows executables against the Windows DSH. Start it with `tests/windows/run`."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from wine import (
    DRIVE_C,
    HOME,
    PROJECT_DIRECTORY,
    TESTS_DIRECTORY,
    USER_DIRECTORY,
    HostError,
    WebHost,
    start_program,
    start_wine,
    to_windows_path,
)

Record = dict[str, Any]

BIN_DIRECTORY = Path(sys.argv[1]).resolve()
OTHER_PROJECT_DIRECTORY = USER_DIRECTORY / "另一个 project"
RECORDED_HOME = USER_DIRECTORY / "recorded"
SECRETS_PATH = USER_DIRECTORY / "secrets.txt"
SECRET = "sk-0123456789abcdef"
BUSY_STATUS = 75
results: list[bool] = []


def check_condition(description: str, condition: object, detail: object = "") -> None:
    results.append(bool(condition))
    print(f"ok   {description}" if condition else f"FAIL {description}: {detail}", flush=True)


def start_command(name: str, *arguments: object) -> subprocess.Popen[str]:
    executable = BIN_DIRECTORY / f"dsh-{name}.exe"
    return start_program(executable, *arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def run_command(name: str, *arguments: object, status: int = 0) -> list[Record]:
    """Checks that the command exits with `status`, and returns its records."""
    process = start_command(name, *arguments)
    stdout, stderr = process.communicate()
    description = f"dsh-{name} {' '.join(map(str, arguments))} exits with {status}"
    check_condition(description, process.returncode == status, (process.returncode, stderr))
    return [json.loads(line) for line in stdout.split("\n") if line.startswith("{")]


def find_log(session_id: str) -> Path:
    return next(HOME.glob(f"sessions/*/{session_id}/session.v4.jsonl.zstd"))


def read_log(session_id: str) -> list[Record]:
    text = subprocess.check_output(["zstd", "-dc", find_log(session_id)])
    return [json.loads(line) for line in text.splitlines()]


def read_child_ids(session_id: str) -> dict[str, str]:
    return {row["label"]: row["childId"] for row in run_command("find-catalog", session_id)}


def check_next_turn(
    host: WebHost, session_id: str, present: Sequence[str] = (), absent: Sequence[str] = ()
) -> None:
    """Checks that a new turn completes, and which texts its model request contains."""
    description = f"DSH continues {session_id} with {[*present]} and without {[*absent]}"
    prompt = f"probe-{uuid.uuid4()}"
    try:
        host.send_prompt(session_id, prompt)
    except HostError as error:
        check_condition(description, False, error)
        return
    request = json.dumps(host.model.last_request["messages"])
    mismatches = [text for text in (prompt, *present) if text not in request]
    mismatches += [text for text in absent if text in request]
    reason = [it for it in read_log(session_id) if it.get("type") == "turn/end"][-1]["data"][
        "reason"
    ]
    is_expected = reason["kind"] == "completed" and not mismatches
    check_condition(description, is_expected, (reason, mismatches))


def check_route(host: WebHost, path: str, **body: object) -> None:
    response = host.send_request(path, **body)
    check_condition(f"{path} {body.get('action', '')} succeeds", response["ok"], response)


@contextmanager
def map_drive(letter: str, directory: Path) -> Iterator[None]:
    """Has the effect of `subst`."""
    link = DRIVE_C.parent / f"dosdevices/{letter}:"
    link.symlink_to(directory)
    try:
        yield
    finally:
        link.unlink()


def record_home() -> None:
    shutil.rmtree(HOME, ignore_errors=True)
    OTHER_PROJECT_DIRECTORY.mkdir(exist_ok=True)
    calls = [json.dumps({"description": label, "prompt": f"PROMPT {label}"}) for label in "ab"]
    with WebHost() as host:
        for session_id in ("hide", "undo", "erase", "live", "alias"):
            host.create_session(session_id, "word-1", "word-2 你好", f"word-3 {SECRET}")
        for session_id in ("parent", "live-parent"):
            host.create_session(session_id, "\n!tool subagent ".join(["spawn", *calls]))
        for session_id in ("deleted", "moved", "torn", "idle"):
            host.create_session(session_id, "word-1")
    shutil.rmtree(RECORDED_HOME, ignore_errors=True)
    shutil.copytree(HOME, RECORDED_HOME, symlinks=True)


def check_readers() -> None:
    directories = {record["cwd"] for record in run_command("ls-sessions")}
    is_expected = directories == {to_windows_path(PROJECT_DIRECTORY)}
    check_condition("cwd has DSH's spelling", is_expected, directories)
    log_path = find_log("hide")
    for operand in ("hide", log_path, to_windows_path(log_path.parent).replace("\\", "/")):
        check_condition("the session has 3 turns", len(run_command("turns", operand)) == 3)
    check_condition("`.` resolves to a session", run_command("turns", "."))
    check_condition("dsh-grep matches Chinese text", run_command("grep", "你好", "--all"))
    events = run_command("cat-log", "hide")
    check_condition("dsh-cat-log prints every event", events == read_log("hide"))
    run_command("fsck", "--all")


def check_editors() -> None:
    """Edits while DSH is not running."""
    run_command("tombstone", "hide", "--turn", 2)
    run_command("tombstone", "undo", "--turn", "1-2")
    run_command("restore", "undo", "--turn", 2)
    child_ids = read_child_ids("parent")
    run_command("retire", "parent", "--child", child_ids["a"])
    run_command("rm-subagent", "parent", child_ids["b"])
    SECRETS_PATH.write_bytes(f"{SECRET}\r\n".encode())
    run_command("erase", "--secrets", SECRETS_PATH, "--yes")
    run_command("erase", "erase", "--turn", 1, "--yes")
    run_command("rm-session", "deleted")
    run_command("restore", "--trashed", "deleted")
    run_command("mv-session", "moved", OTHER_PROJECT_DIRECTORY)
    with find_log("torn").open("ab") as file:
        file.write(bytes(4096))
    run_command("fsck", "torn", status=1)
    run_command("fsck", "torn", "--repair")
    run_command("gc", "--all", "--prune", "0s")
    run_command("fsck", "--all")
    with WebHost() as host:
        check_next_turn(host, "hide", ["word-1", "word-3"], ["word-2"])
        check_next_turn(host, "undo", ["word-2"], ["word-1"])
        check_next_turn(host, "erase", ["word-2"], ["word-1", SECRET])
        for session_id in ("parent", "deleted", "moved", "torn"):
            check_next_turn(host, session_id)
        catalog = host.evaluate_script("""
            const observation = await ctx.sessionQuery.observeSession("parent", {});
            return JSON.stringify(observation.projections.values.subagentCatalog);""")
        is_listed = any(child_id in catalog for child_id in child_ids.values())
        check_condition("DSH lists no subagent", not is_listed, catalog)
        cwd = host.evaluate_script('return ctx.agents.get("moved").session.header.cwd')
        check_condition("DSH has the new cwd", cwd == to_windows_path(OTHER_PROJECT_DIRECTORY), cwd)


def check_editor_excludes_dsh(host: WebHost, session_id: str) -> None:
    """Suspends dsh-erase while it has a temporary file, and so the lock."""
    directory = find_log(session_id).parent
    editor = start_command("erase", session_id, "--turn", 1, "--yes")
    while editor.poll() is None and not any(directory.glob("*.tmp")):
        time.sleep(0.001)
    os.killpg(editor.pid, signal.SIGSTOP)
    message = ""
    try:
        host.send_prompt(session_id, "rejected")
    except HostError as error:
        message = str(error)
    finally:
        os.killpg(editor.pid, signal.SIGCONT)
        editor.communicate()
    check_condition("DSH refuses while dsh-erase has the lock", "writer-held" in message, message)
    check_next_turn(host, session_id)


def check_locks() -> None:
    """Edits while DSH is running without the plugin."""
    sample_directory = next(TESTS_DIRECTORY.glob("sample/sessions/*/session-*"))
    run_command("mv-session", sample_directory, PROJECT_DIRECTORY)
    with WebHost() as host:
        run_command("mv-session", "idle", OTHER_PROJECT_DIRECTORY)
        registry = (HOME / "storages/workspace.json").read_text()
        is_unchanged = OTHER_PROJECT_DIRECTORY.name not in registry
        check_condition("the registry of an idle DSH is unchanged", is_unchanged, registry)
        check_editor_excludes_dsh(host, sample_directory.name)

        check_next_turn(host, "alias")
        with map_drive("s", HOME):
            for operands in (
                ["alias"],
                ["alias", "--home", "c:/USERS/X/.DSH/"],
                ["\\\\?\\" + to_windows_path(find_log("alias"))],
                [f"S:/{find_log('alias').relative_to(HOME)}"],
                ["alias", "--home", "S:/"],
            ):
                run_command("tombstone", *operands, "--turn", 1, status=BUSY_STATUS)
            records = run_command("ls-sessions", "--home", "S:/")
            is_busy = any(it["session"] == "alias" and it["busy"] for it in records)
            check_condition("the session is busy on the mapped drive", is_busy)
        run_command("rm-session", "alias", status=BUSY_STATUS)
        run_command("mv-session", "alias", OTHER_PROJECT_DIRECTORY, status=BUSY_STATUS)
        run_command("erase", "alias", "--turn", 1, "--yes", status=BUSY_STATUS)
        check_next_turn(host, "alias", ["word-1"])
        run_command("fsck", "alias")
    run_command("tombstone", "alias", "--turn", 1)

    # Only the environment of this process shows how it spells the home.
    with map_drive("s", HOME), WebHost(DSH_HOME="S:\\") as host:
        check_next_turn(host, "alias", ["word-2"], ["word-1"])
        run_command("tombstone", "alias", "--turn", 2, status=BUSY_STATUS)
        run_command("tombstone", "hide", "--turn", 2)


def check_plugin() -> None:
    run_command("setup", "plugin", "--profile", "web")
    with WebHost() as host:
        check_next_turn(host, "live")
        run_command("tombstone", "live", "--turn", 2)
        check_next_turn(host, "live", ["word-1"], ["word-2"])
        run_command("restore", "live", "--turn", 2)
        check_next_turn(host, "live", ["word-2"])
        target = {"sessionId": "live", "target": {"turn": 1}}
        check_route(host, "/dsh-turn-eraser", action="delete", **target)
        check_next_turn(host, "live", absent=["word-1"])
        end_seq = run_command("turns", "live", "--turn", 3)[0]["endSeq"]
        fork = host.call_method("session/fork", sessionId="live", atSeq=end_seq)
        check_next_turn(host, fork["sessionId"], ["word-3"], ["word-1"])
        check_route(host, "/dsh-turn-eraser", action="restore", **target)
        check_next_turn(host, "live", ["word-1"])

        run_command("tombstone", "live", "--turn", 2)
        # As a virus scanner would, keep the log open until after the first attempts to replace it.
        script = """
            const fs = process.getBuiltinModule("fs");
            const [descriptor, { renameSync }] = [fs.openSync(argument), fs];
            fs.renameSync = (source, target) => {
              if (target === argument) {
                fs.renameSync = renameSync;
                setTimeout(() => fs.closeSync(descriptor), 500);
              }
              return renameSync(source, target);
            };"""
        host.evaluate_script(script, to_windows_path(find_log("live")))
        run_command("restore", "live", "--turn", 2)
        SECRETS_PATH.write_text(SECRET)
        run_command("erase", "--secrets", SECRETS_PATH, "--yes")
        check_next_turn(host, "live", ["word-2"], [SECRET])

        check_next_turn(host, "live-parent")
        child_id, prefix = read_child_ids("live-parent")["a"], "/dsh-plugin-subagent-delete"
        check_route(host, f"{prefix}/list?parentSessionId=live-parent")
        for verb in ("delete", "restore"):
            check_route(
                host, f"{prefix}/{verb}", parentSessionId="live-parent", subagentId=child_id
            )
        check_next_turn(host, "live-parent")
    run_command("fsck", "--all")
    run_command("setup", "plugin", "--profile", "web", "--remove")


PARTS = {
    "record": record_home,
    "readers": check_readers,
    "editors": check_editors,
    "locks": check_locks,
    "plugin": check_plugin,
}


def main() -> int:
    with start_wine():
        for name in sys.argv[2:] or PARTS:
            print(f"# {name}", flush=True)
            if name != "record":
                shutil.rmtree(HOME)
                shutil.copytree(RECORDED_HOME, HOME, symlinks=True)
            PARTS[name]()
    print(f"{results.count(True)} passed, {results.count(False)} failed")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
