//! A temporary DSH home, and helpers that run the commands under test against it.

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use assert_cmd::assert::Assert;
use plumbing::parts::{self, Lock, path_encoding};
use predicates::str::contains;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::Session;

pub fn get_executable_path(name: &str) -> PathBuf {
    let get_path = |directory: &Path| directory.join(format!("{name}{}", env::consts::EXE_SUFFIX));
    match option_env!("CARGO_BIN_EXE_dsh-turns") {
        Some(path) => get_path(Path::new(path).parent().unwrap()),
        // A rustc wrapper that runs in dash loses each variable with a hyphen in its name.
        None => env::current_exe()
            .unwrap()
            .ancestors()
            .map(get_path)
            .find(|path| path.exists())
            .unwrap(),
    }
}

pub struct Home {
    pub temp_directory: TempDir,
    pub path: PathBuf,
}

impl Home {
    pub fn new() -> Self {
        let temp_directory = TempDir::new().unwrap();
        let path = temp_directory.path().join("home");
        fs::create_dir_all(path.join("sessions")).unwrap();
        Self { temp_directory, path }
    }

    pub fn from_sessions(sessions: &[Session]) -> Self {
        let home = Self::new();
        sessions.iter().for_each(|session| drop(home.store_log(session, &session.encode_log())));
        home
    }

    /// Copies the home at `path`, except its lock files, into a new temporary home.
    pub fn copy_from(path: impl AsRef<Path>) -> Self {
        let home = Self::new();
        let original = Self { path: path.as_ref().into(), ..Self::new() };
        for (path, bytes) in original.read_files() {
            home.write_file(path.strip_prefix(&original.path).unwrap(), bytes);
        }
        home
    }

    pub fn write_file(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    pub fn with_plain_session() -> Self {
        Self::from_sessions(&[Session::build_plain("plain")])
    }

    /// Creates a home in which session `family` has the subagents `a` and `b` and an external row,
    /// `b` has the subagent `grandchild`, and `fork` is a user fork of `family`.
    pub fn with_subagent_tree() -> Self {
        let parent = Session::build_plain("family")
            .add_catalog_row("a")
            .add_catalog_row("b")
            .add_external_row("outside");
        let child_a = Session::build_child("a", "family");
        let child_b = Session::build_child("b", "family").add_catalog_row("grandchild");
        let home = Self::from_sessions(&[
            parent.build_fork("fork"),
            parent,
            child_a,
            child_b,
            Session::build_child("grandchild", "b"),
        ]);
        ["family", "a", "b", "grandchild"].iter().for_each(|id| drop(home.write_cache_record(id)));
        home
    }

    /// Writes `bytes` as the log of `session`. Omits the `.zstd` suffix if they start with `{`.
    pub fn store_log(&self, session: &Session, bytes: &[u8]) -> PathBuf {
        let project_directory =
            path_encoding::encode_project_directory(session.header["cwd"].as_str());
        let directory = self
            .path
            .join("sessions")
            .join(project_directory)
            .join(path_encoding::encode_session_directory(session.get_id()));
        let version_suffix = session.header["version"]
            .as_u64()
            .filter(|&version| version > 0)
            .map(|version| format!(".v{version}"));
        let compression_suffix = if bytes.starts_with(b"{") { "" } else { ".zstd" };
        let path = directory.join(format!(
            "session{}.jsonl{compression_suffix}",
            version_suffix.unwrap_or_default()
        ));
        fs::create_dir_all(directory).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    /// Returns the path of the attachment that [`Self::store_log_with_image`] writes.
    pub fn get_image_path(&self) -> PathBuf {
        self.path.join("attachments/v1/objects/ab").join("ab".repeat(32))
    }

    /// Stores `session` with an image as its first prompt, and writes the image attachment.
    pub fn store_log_with_image(&self, session: &Session) {
        let attachment_id = format!("sha256:{}", "ab".repeat(32));
        let attachment = json!({"attachmentId": attachment_id, "mediaType": "image/png", "bytes": 3, "width": 1, "height": 1});
        let content = json!([{"type": "image", "attachment": attachment}]);
        self.store_log(
            session,
            &session.encode_mutated_log("user/message", |event| {
                event["data"]["content"] = content.clone()
            }),
        );
        self.write_file(self.get_image_path(), "png");
    }

    /// Writes a projection cache record for session `id` and returns its path.
    pub fn write_cache_record(&self, id: &str) -> PathBuf {
        let build_row = |value| json!({"ver": 1, "seq": 1, "val": value});
        let rows = json!({"title": build_row("cached title"), "subagentCatalog": build_row("stale"), "sessionListMetadata": build_row("kept")});
        let identity = json!({"createdAt": Session::new(id).header["createdAt"]});
        fs::create_dir_all(self.get_cache_record_path(id).parent().unwrap()).unwrap();
        fs::write(
            self.get_cache_record_path(id),
            json!({"version": 7, "record": {"identity": identity, "rows": rows}}).to_string(),
        )
        .unwrap();
        self.get_cache_record_path(id)
    }

    /// Makes the title in the cache record of session `id` current as of the log's last event.
    pub fn update_cache_record_seq(&self, id: &str) {
        let (path, text) = (self.get_cache_record_path(id), self.read_log_text(id));
        let last_event: Value = serde_json::from_str(text.lines().last().unwrap()).unwrap();
        let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        record["record"]["rows"]["title"]["seq"] = last_event["seq"].clone();
        fs::write(path, record.to_string()).unwrap();
    }

    /// Creates the profile `name` and returns the path of its `package.json`.
    pub fn create_profile(&self, name: &str) -> PathBuf {
        let manifest_path = self.path.join("profiles").join(name).join("package.json");
        let content = json!({"name": name, "dependencies": {"other": "1.0.0"}, "dsh": {"profile": {"bundles": ["base"]}}});
        fs::create_dir_all(manifest_path.parent().unwrap()).unwrap();
        fs::write(&manifest_path, format!("{content:#}\n")).unwrap();
        manifest_path
    }

    pub fn get_cache_record_path(&self, id: &str) -> PathBuf {
        self.path
            .join("storages")
            .join("session_projcache")
            .join("sessions")
            .join(format!("{id}.json"))
    }

    pub fn find_session_directory(&self, id: &str) -> PathBuf {
        let projects = fs::read_dir(self.path.join("sessions")).unwrap();
        let mut directories = projects
            .map(|entry| entry.unwrap().path().join(path_encoding::encode_session_directory(id)));
        directories
            .find(|directory| directory.exists())
            .unwrap_or_else(|| panic!("session {id} not found"))
    }

    pub fn find_log_path(&self, id: &str) -> PathBuf {
        parts::find_newest_generation(&self.find_session_directory(id)).unwrap().unwrap()
    }

    pub fn read_log_bytes(&self, id: &str) -> Vec<u8> {
        fs::read(self.find_log_path(id)).unwrap()
    }

    /// Returns the log text of session `id`, decompressed by the zstd crate, not by our decoder.
    pub fn read_log_text(&self, id: &str) -> String {
        let bytes = self.read_log_bytes(id);
        String::from_utf8(if bytes.starts_with(b"{") {
            bytes
        } else {
            zstd::decode_all(&bytes[..]).unwrap()
        })
        .unwrap()
    }

    /// Reads every file except lock files, which a command may create even when it refuses an edit.
    pub fn read_files(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let mut files = BTreeMap::new();
        let mut stack = vec![self.path.clone()];
        while let Some(path) = stack.pop() {
            if path.is_dir() {
                stack.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
            } else if path.extension().is_none_or(|extension| extension != "lock") {
                files.insert(path.clone(), fs::read(path).unwrap());
            }
        }
        files
    }

    pub fn list_temp_files(&self) -> Vec<PathBuf> {
        let is_temp_file = |path: &PathBuf| {
            let name = path.strip_prefix(&self.path).unwrap().to_str().unwrap();
            name.contains(".dsh-plumbing")
                || name.ends_with(".journal")
                || name.ends_with("pending-registry.json")
        };
        self.read_files().into_keys().filter(is_temp_file).collect()
    }

    pub fn read_storage(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path.join("storages").join(name)).unwrap()).unwrap()
    }

    /// Writes a workspace that lists `ids`, pins the first, and gives each of them one schedule.
    pub fn write_registry(&self, directory: &str, ids: &[&str]) {
        let time = "2026-01-01T00:00:00.000Z";
        let workspace = json!({"path": directory, "title": "main", "sessionIds": ids, "createdAt": time, "updatedAt": time});
        let global = json!({"initialized": true, "workspaceIds": ["w1"], "archivedSessionIds": [], "pinnedSessionIds": &ids[..1]});
        let workspaces = json!({"unit": {"name": "workspace", "version": 2}, "global": global, "tables": {"workspaces": {"w1": workspace}}});
        self.write_file("storages/workspace.json", workspaces.to_string());
        let build_task = |id: &&str| {
            let record = json!({"id": id, "kind": "every", "title": "nightly", "prompt": "scheduled prompt", "everySeconds": 86400, "scheduledAt": "2099-01-01T00:00:00.000Z"});
            (id.to_string(), json!({"sessionId": id, "record": record, "status": "active"}))
        };
        let tasks: serde_json::Map<_, _> = ids.iter().map(build_task).collect();
        let schedules = json!({"unit": {"name": "schedule", "version": 1}, "global": null, "tables": {"tasks": tasks}});
        self.write_file("storages/schedule.json", schedules.to_string());
    }

    /// Returns the directory of each session's workspace, the pinned ids and the task ids, sorted.
    pub fn read_registry_state(&self) -> Value {
        let (file, schedules) =
            (self.read_storage("workspace.json"), self.read_storage("schedule.json"));
        let mut directory_names = BTreeMap::new();
        for workspace in file["tables"]["workspaces"].as_object().unwrap().values() {
            for id in workspace["sessionIds"].as_array().unwrap() {
                let name = workspace["path"].as_str().unwrap().rsplit(['/', '\\']).next();
                assert!(
                    directory_names.insert(id.as_str().unwrap(), name).is_none(),
                    "{id} is in two workspaces"
                );
            }
        }
        let task_ids: BTreeSet<_> =
            schedules["tables"]["tasks"].as_object().unwrap().keys().collect();
        json!([directory_names, file["global"]["pinnedSessionIds"], task_ids])
    }

    /// Acquires the lock of session `id`, as a running DSH does.
    pub fn lock_session(&self, id: &str) -> Lock {
        parts::try_acquire(&self.find_session_directory(id).join("session.lock")).unwrap().unwrap()
    }

    /// Builds a command for `program` whose environment points only to this home.
    pub fn build_program_command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        for name in ["DSH_SESSIONS_DIR", "DSH_SESSION_ID", "DSH_PLACEHOLDER"] {
            command.env_remove(name);
        }
        let search_path = env::var_os("PATH").unwrap();
        let bin_directory = get_executable_path("dsh-turns").parent().unwrap().to_owned();
        command.env(
            "PATH",
            env::join_paths([bin_directory].into_iter().chain(env::split_paths(&search_path)))
                .unwrap(),
        );
        // dsh-erase searches the temporary directory for DSH's spill files.
        command.envs(["TMPDIR", "TMP"].map(|name| (name, self.temp_directory.path())));
        command.env("XDG_CACHE_HOME", self.temp_directory.path().join("user-cache"));
        command.env("DSH_HOME", &self.path).current_dir(self.temp_directory.path());
        command
    }

    /// Builds a `dsh-*` command from `command_line`, which is split on whitespace.
    pub fn build_command(&self, command_line: &str) -> Command {
        let mut words = command_line.split_whitespace();
        let mut command = self.build_program_command(get_executable_path(words.next().unwrap()));
        command.args(words);
        command
    }

    pub fn run_command(&self, command_line: &str) -> CommandResult {
        self.run_with_stdin(b"", command_line)
    }

    /// Runs `command_line` followed by `extra_args`, which may contain spaces.
    pub fn run_with_args(
        &self,
        command_line: &str,
        extra_args: &[&dyn AsRef<std::ffi::OsStr>],
    ) -> CommandResult {
        CommandResult::from_command(self.build_command(command_line).args(extra_args), b"")
    }

    /// Runs a ` | `-separated pipeline on `input`. Every command except the last must succeed.
    pub fn run_with_stdin(&self, input: impl AsRef<[u8]>, command_line: &str) -> CommandResult {
        match command_line.rsplit_once(" | ") {
            None => {
                CommandResult::from_command(&mut self.build_command(command_line), input.as_ref())
            }
            Some((upstream_commands, last_command)) => self.run_with_stdin(
                self.run_with_stdin(input, upstream_commands).expect_bytes(),
                last_command,
            ),
        }
    }

    /// Asserts that `command_line` exits with `expected_code`, prints `expected_message` on stderr
    /// and nothing on stdout, and modifies no file.
    #[track_caller]
    pub fn assert_refused(
        &self,
        input: impl AsRef<[u8]>,
        command_line: &str,
        expected_code: i32,
        expected_message: &str,
    ) {
        let files_before = self.read_files();
        self.run_with_stdin(input, command_line)
            .assert_failure(expected_code, expected_message)
            .0
            .stdout("");
        assert!(self.read_files() == files_before, "`{command_line}` changed a file");
    }

    pub fn read_turn_states(&self, id: &str) -> Value {
        self.run_command(&format!("dsh-turns {id}")).get_field_values("state")
    }

    pub fn list_child_ids(&self, id: &str) -> Value {
        self.run_command(&format!("dsh-find-catalog {id}")).get_field_values("childId")
    }

    pub fn list_session_ids(&self) -> Vec<String> {
        let records = self.run_command("dsh-ls-sessions --subagents").expect_records();
        let mut ids: Vec<_> =
            records.iter().map(|record| record["session"].as_str().unwrap().to_owned()).collect();
        ids.sort();
        ids
    }

    /// Returns the seqs of the events on the surface of session `id`.
    pub fn read_surface_seqs(&self, id: &str) -> Vec<u64> {
        let text = self
            .run_with_args("dsh-cat-log --surface", &[&id])
            .expect_text()
            .replace(r"\ud83d", "?");
        text.lines()
            .skip(1)
            .map(|line| serde_json::from_str::<Value>(line).unwrap()["seq"].as_u64().unwrap())
            .collect()
    }

    pub fn count_tokens(&self, id: &str) -> i64 {
        self.run_with_args("dsh-turns", &[&id])
            .expect_records()
            .iter()
            .map(|turn| turn["tokens"].as_i64().unwrap())
            .sum()
    }
}

/// Returns `receipts` without the fields in which a dry run differs from the real run.
pub fn strip_run_fields(mut receipts: Vec<Value>) -> Vec<Value> {
    for receipt in &mut receipts {
        receipt
            .as_object_mut()
            .unwrap()
            .retain(|key, _| !["dryRun", "operationId", "plan"].contains(&key.as_str()));
    }
    receipts
}

pub fn get_field_values(records: &[Value], key: &str) -> Value {
    records.iter().map(|record| record[key].clone()).collect()
}

pub struct CommandResult(pub Assert);

impl CommandResult {
    pub fn from_command(command: &mut Command, input: &[u8]) -> Self {
        let mut command =
            assert_cmd::Command::from_std(std::mem::replace(command, Command::new("")));
        Self(command.write_stdin(input).timeout(Duration::from_secs(300)).assert())
    }

    #[track_caller]
    pub fn assert_success(self) -> Self {
        Self(self.0.success())
    }

    #[track_caller]
    pub fn assert_failure(self, expected_code: i32, expected_message: &str) -> Self {
        Self(self.0.code(expected_code).stderr(contains(expected_message)))
    }

    pub fn get_exit_code(&self) -> Option<i32> {
        self.0.get_output().status.code()
    }

    /// Returns stdout without checking the exit status.
    pub fn get_stdout_text(&self) -> String {
        String::from_utf8_lossy(&self.0.get_output().stdout).into_owned()
    }

    pub fn parse_stdout_records(&self) -> Vec<Value> {
        self.get_stdout_text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn expect_bytes(self) -> Vec<u8> {
        self.assert_success().0.get_output().stdout.clone()
    }

    #[track_caller]
    pub fn expect_text(self) -> String {
        self.assert_success().get_stdout_text()
    }

    #[track_caller]
    pub fn expect_records(self) -> Vec<Value> {
        self.assert_success().parse_stdout_records()
    }

    #[track_caller]
    pub fn expect_record(self) -> Value {
        let mut records = self.expect_records();
        assert_eq!(records.len(), 1, "{records:?}");
        records.remove(0)
    }

    #[track_caller]
    pub fn get_field_values(self, key: &str) -> Value {
        get_field_values(&self.expect_records(), key)
    }
}
