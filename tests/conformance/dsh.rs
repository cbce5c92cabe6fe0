//! Runs the real DSH to load and record sessions.

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead, BufReader, Lines, Write},
    path::PathBuf,
    process::{Child, ChildStdout, Command, Stdio},
    sync::LazyLock,
};

use serde_json::{Value, json};

use crate::support::{CommandResult, Home};

fn build_host_command(home: &Home, subcommand: &str) -> Command {
    let mut command =
        home.build_program_command(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/host/dsh-host"));
    command.arg(subcommand).arg(&home.path);
    command
}

/// Returns DSH's load result for each of `ids`, or for every session if `ids` is empty.
pub fn read_load_results(home: &Home, ids: &[String]) -> BTreeMap<String, Value> {
    let result = CommandResult::from_command(build_host_command(home, "load").args(ids), b"");
    let records = result.parse_stdout_records();
    let stderr = String::from_utf8_lossy(&result.0.get_output().stderr);
    assert!(records.len() >= ids.len().max(1), "{stderr}");
    let key_by_id = |mut record: Value| {
        record.as_object_mut().unwrap().shift_remove("ms");
        (record["session"].as_str().unwrap().to_owned(), record)
    };
    records.into_iter().map(key_by_id).collect()
}

/// Asserts that every session loads, identically with and without the cache. Returns the results.
#[track_caller]
pub fn assert_sessions_load(home: &Home) -> BTreeMap<String, Value> {
    let cached_results = read_load_results(home, &[]);
    let storages = home.path.join("storages");
    assert!(cached_results.values().all(|result| result["ok"] == true), "{cached_results:#?}");
    assert!(cached_results.keys().eq(&home.list_session_ids()));
    if storages.exists() {
        let staging_path = home.temp_directory.path().join("storages");
        fs::rename(&storages, &staging_path).unwrap();
        assert_eq!(read_load_results(home, &[]), cached_results);
        fs::rename(staging_path, storages).unwrap();
    }
    cached_results
}

/// Returns the next request as JSON. Asserts that no message is empty and that calls have results.
#[track_caller]
pub fn read_next_request(home: &Home, id: &str) -> String {
    let messages = CommandResult::from_command(build_host_command(home, "context").arg(id), b"")
        .expect_records();
    assert!(
        messages.iter().all(|message| message["content"] != json!([]) && message["content"] != "")
    );
    let blocks = || messages.iter().filter_map(|message| message["content"].as_array()).flatten();
    let collect_ids = |kind: &str, key: &str| -> Vec<_> {
        blocks().filter(|block| block["type"] == kind).map(|block| block[key].to_string()).collect()
    };
    assert_eq!(collect_ids("tool_use", "id"), collect_ids("tool_result", "tool_use_id"));
    json!(messages).to_string()
}

/// Runs one turn in every session of `home`. Returns the `finish` and the `context` of each.
pub fn run_turn_in_each_session(home: &Home) -> BTreeMap<String, Value> {
    let records = CommandResult::from_command(&mut build_host_command(home, "continue"), b"")
        .expect_records();
    records.into_iter().map(|record| (record["session"].as_str().unwrap().into(), record)).collect()
}

/// A DSH process that keeps a session locked until this value is dropped.
pub struct HostSession(Child, Lines<BufReader<ChildStdout>>);

impl HostSession {
    /// Returns `None` if DSH could not open the session.
    pub fn try_open_session(home: &Home, id: &str) -> Option<Self> {
        let mut child = build_host_command(home, "talk")
            .arg(id)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut session = Self(child, lines);
        session.1.next().map(|_| session)
    }

    pub fn open_session(home: &Home, id: &str) -> Self {
        Self::try_open_session(home, id).expect("DSH opens the session")
    }

    pub fn send_prompt(&mut self, prompt: &str) -> Value {
        writeln!(self.0.stdin.as_mut().unwrap(), "{}", json!(prompt)).unwrap();
        serde_json::from_str(&self.1.next().expect("DSH answers").unwrap()).unwrap()
    }
}

impl Drop for HostSession {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        self.0.wait().unwrap();
    }
}

pub fn format_bash_call(command: &str) -> String {
    format!("bash {}", json!({"command": command, "description": "run"}))
}

pub fn format_subagent_call(tool: &str, label: &str, prompt: &str) -> String {
    format!("{tool} {}", json!({"description": label, "prompt": format!("PROMPT {prompt}")}))
}

/// Returns a new home with the DSH-recorded sessions `plain`, `compacted`, `pruned` and `family`.
pub fn create_recorded_home() -> Home {
    static RECORDED_FILES: LazyLock<Vec<(PathBuf, Vec<u8>)>> = LazyLock::new(record_sessions);
    let home = Home::new();
    for (path, bytes) in &*RECORDED_FILES {
        fs::create_dir_all(home.path.join(path).parent().unwrap()).unwrap();
        fs::write(home.path.join(path), bytes).unwrap();
    }
    home
}

fn record_sessions() -> Vec<(PathBuf, Vec<u8>)> {
    let todos = json!({"todos": [{"content": "test", "status": "pending"}]});
    let nested_prompt =
        format!("child-b\n!tool {}", format_subagent_call("subagent", "grandchild", "grandchild"));
    let scripts = [
        (
            "plain",
            vec![
                "turn-1 hello".into(),
                format!("turn-2 list\n!tool {}", format_bash_call("echo OUT-2")),
                format!(
                    "turn-3 试试 😀\n!tool {} && {}\n!say 400",
                    format_bash_call("echo OUT-3a"),
                    format_bash_call("echo OUT-3b; exit 3")
                ),
                "turn-4 fails\n!error".into(),
                "turn-5 is retried\n!flaky".into(),
                format!("turn-6 plans\n!tool todo_write {todos}"),
            ],
        ),
        (
            "compacted",
            [
                "turn-1\n!say 3000",
                "turn-2\n!say 3000",
                "turn-3\n!say 3000",
                "/compact",
                "turn-4",
                "turn-5",
            ]
            .map(Into::into)
            .into(),
        ),
        (
            "pruned",
            vec![
                "turn-1".into(),
                format!("turn-2\n!tool {}\n!overflow", format_bash_call("seq 1 7000")),
                "turn-3".into(),
            ],
        ),
        (
            "family",
            vec![
                "turn-1".into(),
                format!(
                    "turn-2\n!tool {} && {}",
                    format_subagent_call("subagent", "first", "child-a"),
                    format_subagent_call("subagent", "second", &nested_prompt)
                ),
                "/wait".into(),
                format!(
                    "turn-3\n!tool {}",
                    format_subagent_call("subagent_fork", "forked", "child-c")
                ),
                "/wait".into(),
            ],
        ),
    ];
    // The sessions' working directory must outlive this home, so that its copies can be resumed.
    let directory = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("recording");
    let home = Home { path: directory.join("home"), ..Home::new() };
    drop(fs::remove_dir_all(&directory));
    fs::create_dir_all(&home.path).unwrap();
    for (id, prompts) in scripts {
        let mut session = HostSession::open_session(&home, id);
        prompts.iter().for_each(|prompt| drop(session.send_prompt(prompt)));
    }
    let read_subdirectory =
        |subdirectory| Home { path: home.path.join(subdirectory), ..Home::new() }.read_files();
    let files = read_subdirectory("sessions").into_iter().chain(read_subdirectory("storages"));
    files.map(|(path, bytes)| (path.strip_prefix(&home.path).unwrap().into(), bytes)).collect()
}
