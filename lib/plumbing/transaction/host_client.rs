//! Client for the plugin's channel in a running DSH. dsh-log(5) specifies the protocol.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, BufRead, BufReader, Cursor, Read, Seek, Write},
    path::{Path, PathBuf},
    sync::{Mutex, mpsc},
    thread,
    time::Duration,
};

use serde::Deserialize;
use serde_json::json;
use tempfile::SpooledTempFile;

use crate::{
    codec::{
        Span,
        json::{Patch, lossless},
        splices::Splices,
    },
    error::{Cause, Error, PathContext, Result, fail},
    events::{Event, Kind, NEWEST_VERSION, Role},
    fs::{
        atomic, paths,
        platform::{self, Channel},
    },
    home::{Home, Session, cache},
    limits::MIB,
};

/// Timeout for the `open` and `refresh` requests.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);

/// The sockets that timed out. This process sends them no further requests.
static UNRESPONSIVE_SOCKETS: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// A connection to a host. After `prove`, it has exclusive access to the session until it closes.
pub(super) struct HostConnection {
    socket: String,
    channel: Option<BufReader<Channel>>,
    /// Whether a turn was running when the session was opened.
    pub is_turn_running: bool,
    /// Whether the host applies the pending changes of a subagent before its next step.
    pub applies_pending: bool,
    /// Why the host cannot replace the log, if it cannot.
    pub replace_error: Option<String>,
}

pub(super) type Request = Box<dyn Read + Send>;

pub(super) struct ReplaceRequest {
    /// The number of bytes of the stored log that the new file covers.
    pub stored_bytes: u64,
    /// Whether the change is invisible to the model, and so is allowed during a turn.
    pub rows_only: bool,
    /// Whether the `PRESERVED_CACHE_ROWS` of the cache record remain valid.
    pub preserves_cache_rows: bool,
    pub splice_passes: Vec<Splices>,
    pub appended: Vec<u8>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Reply {
    /// The name of a file to create in the log's directory, as proof of write access.
    challenge: Option<String>,
    running: bool,
    applies_pending: bool,
    replace_error: Option<String>,
    busy: Option<String>,
    error: Option<String>,
}

fn get_hosts_directory(home: &Home) -> PathBuf {
    home.get_state_directory().join("hosts")
}

fn encode_request(request: serde_json::Value) -> Request {
    Box::new(Cursor::new(lossless::format_json(&request, false)))
}

impl HostConnection {
    pub fn connect_all(home: &Home) -> impl Iterator<Item = Self> {
        #[derive(Deserialize)]
        struct Address {
            socket: String,
        }
        // A crashed host leaves a stale address file, so connection errors are ignored.
        let addresses = paths::list_directory(&get_hosts_directory(home)).unwrap_or_default();
        addresses
            .into_iter()
            .filter(|path| paths::get_file_name(path).ends_with(".json"))
            .filter_map(|path| {
                let Address { socket } = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
                let channel = platform::connect_channel(&socket).ok().map(BufReader::new)?;
                Some(Self {
                    socket,
                    channel: Some(channel),
                    is_turn_running: false,
                    applies_pending: false,
                    replace_error: None,
                })
            })
    }

    /// Connects to the host that has `session` open, and waits until it has flushed the log.
    pub fn connect_to_lock_holder(session: &Session) -> Result<Option<Self>> {
        for mut host in session.get_home().into_iter().flat_map(Self::connect_all) {
            let open_request = json!({"op": "open", "session": session.get_id(), "protocol": 2});
            if let Some(reply) = host.prove_write_access(open_request, session.get_directory())? {
                return Ok(Some(Self {
                    is_turn_running: reply.running,
                    applies_pending: reply.applies_pending,
                    replace_error: reply.replace_error,
                    ..host
                }));
            }
        }
        Ok(None)
    }

    /// Sends `open_request`, and answers the host's challenge with a file in `directory`. Returns
    /// `None` if the host does not have what the request names.
    fn prove_write_access(
        &mut self,
        open_request: serde_json::Value,
        directory: &Path,
    ) -> Result<Option<Reply>> {
        let reply = self.send_request(encode_request(open_request), HANDSHAKE_TIMEOUT)?;
        let Some(challenge_name) = reply.and_then(|reply| reply.challenge) else { return Ok(None) };
        let challenge_path = directory.join(paths::get_file_name(challenge_name.as_ref()));
        fs::File::create_new(&challenge_path).with_path_context(&challenge_path)?;
        let prove_result =
            self.send_request(encode_request(json!({"op": "prove"})), REQUEST_TIMEOUT);
        atomic::remove_path(&challenge_path).with_path_context(&challenge_path)?;
        prove_result
    }

    /// Makes the host close the session and release its lock.
    pub fn release_session(&mut self) -> Result<()> {
        self.execute_request(encode_request(json!({"op": "release"}))).map_err(|error| match error
            .cause
        {
            Cause::Busy => error,
            _ => Error::new(
                Cause::Busy,
                format!("busy: DSH cannot close this session ({error}); quit DSH"),
            ),
        })
    }

    /// Sends a `registry` request about the sessions `ids` to every host of `home`. Returns whether
    /// there is a host, and every host has applied it.
    pub fn update_registries(
        home: &Home,
        ids: &BTreeSet<String>,
        build_request: impl Fn() -> serde_json::Value,
    ) -> bool {
        // A host takes the title of a restored session from the cache record.
        Self::refresh_sessions(home, ids);
        let update_registry = |mut host: Self| {
            let open_request = json!({"op": "open", "home": true, "protocol": 2});
            matches!(host.prove_write_access(open_request, &get_hosts_directory(home)), Ok(Some(_)))
                && host.execute_request(encode_request(build_request())).is_ok()
        };
        Self::connect_all(home).map(update_registry).min().unwrap_or(false)
    }

    /// Builds the request to append `lines`. The host requires their seqs to be the next ones.
    pub fn build_append_request(lines: &[u8]) -> Result<Request> {
        let mut request = br#"{"op":"append","events":"#.to_vec();
        write_tombstones(lines, &mut request)?;
        request.extend(b"}\n");
        Ok(Box::new(Cursor::new(request)))
    }

    /// Builds the request to rename `temp_path` over the log and replace the in-memory events.
    pub fn build_replace_request(temp_path: &Path, replacement: ReplaceRequest) -> Result<Request> {
        let ReplaceRequest {
            stored_bytes,
            rows_only,
            preserves_cache_rows,
            splice_passes,
            appended,
        } = replacement;
        let preserved_rows =
            if preserves_cache_rows { &cache::PRESERVED_CACHE_ROWS[..] } else { &[] };
        let mut request = SpooledTempFile::new(4 * MIB);
        let file_name = paths::get_file_name(temp_path);
        let request_prefix = json!({"op": "replace", "file": file_name, "length": stored_bytes, "rowsOnly": rows_only, "keep": preserved_rows});
        let request_prefix = request_prefix.to_string();
        write!(request, r#"{},"events":"#, &request_prefix[..request_prefix.len() - 1])?;
        write_tombstones(&appended, &mut request)?;
        request.write_all(br#","changed":["#)?;
        let (mut text, mut separator) = (Vec::new(), "");
        for mut splices in splice_passes {
            for splice in splices.list_sorted() {
                text.clear();
                splices.read_replacement(splice)?.read_to_end(&mut text)?;
                request.write_all(std::mem::replace(&mut separator, ",").as_bytes())?;
                request.write_all(&expand_source_seqs(&text, |_| true)?)?;
            }
        }
        request.write_all(b"]}\n")?;
        request.rewind()?;
        Ok(Box::new(request))
    }

    pub fn execute_request(&mut self, request: Request) -> Result<()> {
        atomic::check_fault_injection()?;
        match self.send_request(request, REQUEST_TIMEOUT)? {
            Some(_) => Ok(()),
            None => fail!(
                Failed,
                "DSH did not reply; run dsh-turns to check whether the edit was applied"
            ),
        }
    }

    /// Notifies each host of `home` that its in-memory state of the sessions in `ids` is stale.
    pub fn refresh_sessions(home: &Home, ids: &BTreeSet<String>) {
        if ids.is_empty() {
            return;
        }
        // Errors are ignored: the edit is stored, and a host without the plugin stays stale too.
        for mut host in Self::connect_all(home) {
            let _ = host.send_request(
                encode_request(json!({"op": "refresh", "sessions": ids})),
                HANDSHAKE_TIMEOUT,
            );
        }
    }

    /// Sends `request` and returns the reply, or `None` if no valid reply arrives within `timeout`.
    /// The read runs on a thread because Windows named pipes have no read timeout.
    fn send_request(&mut self, mut request: Request, timeout: Duration) -> Result<Option<Reply>> {
        let is_unresponsive = UNRESPONSIVE_SOCKETS.lock().unwrap().contains(&self.socket);
        let Some(mut channel) = self.channel.take().filter(|_| !is_unresponsive) else {
            return Ok(None);
        };
        let (sender, receiver) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            let mut line = String::new();
            let send_result = io::copy(&mut request, channel.get_mut());
            let reply = send_result.and_then(|_| channel.read_line(&mut line)).ok();
            let _ = sender.send((reply.and_then(|_| serde_json::from_str(&line).ok()), channel));
        })?;
        let Ok((reply, channel)) = receiver.recv_timeout(timeout) else {
            UNRESPONSIVE_SOCKETS.lock().unwrap().insert(self.socket.clone());
            return Ok(None);
        };
        self.channel = Some(channel);
        match reply {
            Some(Reply { busy: Some(reason), .. }) => {
                Err(Error::new(Cause::Busy, reason).with_context("busy"))
            }
            Some(Reply { error: Some(reason), .. }) => fail!(Failed, "DSH refused: {reason}"),
            reply => Ok(reply),
        }
    }
}

/// Writes `lines` as a JSON array. They must be tombstones (pairs of a price row and a user
/// message), because other events could contradict the agent state of an open session.
fn write_tombstones(lines: &[u8], out: &mut dyn Write) -> Result<()> {
    let kinds = [Kind::Prune, Kind::Message(Role::User)].into_iter().cycle();
    let lines = lines.split_inclusive(|&byte| byte == b'\n').zip(kinds);
    let events = lines.map(|(line, kind)| expand_source_seqs(line, |event| event.kind == kind));
    let events = events.collect::<Result<Vec<_>>>()?;
    Ok(out.write_all(&[b"[", &events.join(&b',')[..], b"]"].concat())?)
}

/// Returns the event in `line` with its `sourceEventSeqs` ranges expanded, as DSH has it in memory.
fn expand_source_seqs(line: &[u8], is_allowed: impl Fn(&Event) -> bool) -> Result<Vec<u8>> {
    let expand_ranges = |event: &Event| {
        let seqs = event.iter_source_ranges().flatten().flatten();
        let mut patch = Patch::default();
        patch.replace_value(
            event.json.get("sourceEventSeqs"),
            json!(Vec::from_iter(seqs)).to_string(),
        );
        is_allowed(event).then(|| patch.apply_to_value(event.json))
    };
    match Event::parse_and_visit(line, Span::default(), NEWEST_VERSION, expand_ranges) {
        Ok(Some(event)) => Ok(event),
        _ => fail!(Busy, "busy: cannot apply this change to an open session; quit DSH first"),
    }
}
