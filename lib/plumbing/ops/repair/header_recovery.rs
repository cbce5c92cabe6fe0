//! Rebuilds a lost header from the log's path, its events and the other sessions of its project.

use std::{
    fs::File,
    io::{self, Seek, SeekFrom, Write},
    sync::LazyLock,
};

use regex::Regex;
use serde_json::{Map, Value, json};

use crate::{
    codec::{Span, frames, recovery, writer::Writer},
    error::{Result, fail},
    events::{Event, Kind, NEWEST_VERSION, message},
    fs::paths,
    home::{
        Session,
        path_encoding::{self, Generation},
        session::find_newest_generation,
    },
    limits::MIB,
};

/// What the events reveal about their session.
#[derive(Default)]
struct EventFacts {
    first_time: Option<i64>,
    /// The first directory that an event names and that maps to the session's project.
    cwd: Option<String>,
    is_seeded: bool,
    is_subagent: bool,
    /// The last other session that an upload marker names: the origin of a fork.
    origin_id: Option<String>,
}

/// Returns a temporary copy of the log of `session` that starts with a rebuilt header.
pub fn rebuild_log(session: &Session) -> Result<File> {
    let is_known = |generation: &Generation| generation.version <= NEWEST_VERSION;
    let (Some(generation), Some(_)) =
        (session.get_generation().filter(is_known), session.get_home())
    else {
        fail!(Refused, "cannot rebuild the header: the log's path does not identify a session")
    };
    let mut file = File::open(&session.log_path)?;
    let Some(body_offset) = find_body_offset(&file, generation)? else {
        fail!(Refused, "cannot rebuild the header: the log's first event is lost too")
    };
    let header = build_header(session, &file, generation)?;
    let mut copy = tempfile::tempfile()?;
    let mut writer = Writer::new(&copy, generation.is_compressed);
    writeln!(writer, "{header}").and_then(|()| writer.flush())?;
    drop(writer);
    file.seek(SeekFrom::Start(body_offset))?;
    io::copy(&mut file, &mut copy)?;
    Ok(copy)
}

fn read_line_at(mut file: &File, offset: u64) -> io::Result<Vec<u8>> {
    file.seek(SeekFrom::Start(offset))?;
    Ok(frames::read_first_line(file).unwrap_or_default())
}

/// Returns the file offset of the first event. Only the remains of a header may precede it.
fn find_body_offset(file: &File, generation: Generation) -> Result<Option<u64>> {
    let mut next_offset = Some(0);
    while let Some(offset) = next_offset.filter(|&offset| offset < MIB as u64) {
        let line = read_line_at(file, offset)?;
        let json = line.trim_ascii_end();
        let seq =
            Event::parse_and_visit(json, Span::default(), generation.version, |event| event.seq);
        if seq.is_ok_and(|seq| seq == 0 || offset == 0) {
            return Ok(Some(offset));
        }
        next_offset = match generation.is_compressed {
            true => recovery::find_frame_start(file, offset + 1)?,
            false => (offset == 0 && !line.is_empty()).then_some(line.len() as u64),
        };
    }
    Ok(None)
}

fn build_header(session: &Session, file: &File, generation: Generation) -> Result<Value> {
    let (id, version) = (session.get_id(), generation.version);
    let project_directory = paths::get_parent(session.get_directory());
    let project = paths::get_file_name(project_directory);
    let is_in_project = |cwd: Option<&str>| path_encoding::encode_project_directory(cwd) == project;
    let facts = collect_event_facts(file, generation, &id, &|cwd| is_in_project(Some(cwd)))?;
    let siblings: Vec<_> = (paths::list_directory(project_directory)?.iter())
        .filter_map(|directory| find_newest_generation(directory).ok()?)
        .map(|log_path| Session { log_path, ..session.clone() })
        .filter_map(|sibling| Some((sibling.read_header().ok()?, sibling)))
        .collect();
    let mut header = json!({"type": "session", "version": version, "id": id});
    header["createdAt"] = facts.first_time.unwrap_or(0).max(0).into();
    let mut sibling_cwds = siblings.iter().filter_map(|(header, _)| header.cwd.clone());
    if let Some(cwd) = facts.cwd.or_else(|| sibling_cwds.find(|cwd| is_in_project(Some(cwd)))) {
        header["cwd"] = cwd.into();
    }
    if version >= 2 {
        header["isSeeded"] = facts.is_seeded.into();
    }
    header["delegationDepth"] = 0.into();
    let is_parent = |sibling: &Session| {
        sibling
            .read_catalog()
            .is_ok_and(|catalog| catalog.rows.iter().any(|row| row.child_id == id))
    };
    if let Some((parent, _)) =
        siblings.iter().find(|(_, sibling)| facts.is_subagent && is_parent(sibling))
    {
        let parent_json: Value = serde_json::from_slice(&parent.line).unwrap_or_default();
        header["parentSession"] = parent.id.clone().into();
        header["origin"] = "subagent".into();
        header["delegationDepth"] =
            (parent_json["delegationDepth"].as_u64().unwrap_or(0).saturating_add(1)).into();
    } else if let Some(origin_id) = facts.origin_id {
        header["parentSession"] = origin_id.into();
    }
    // The members of a header that is still a JSON object take precedence over inferred ones.
    let old_line = read_line_at(file, 0)?;
    let old_members: Map<_, _> =
        serde_json::from_slice(old_line.trim_prefix("\u{feff}".as_bytes())).unwrap_or_default();
    if !old_members.contains_key("seq") {
        for (key, value) in old_members {
            if !["type", "version", "id"].contains(&&*key) {
                header[key] = value;
            }
        }
    }
    if !is_in_project(header["cwd"].as_str()) {
        fail!(
            Refused,
            "cannot rebuild the header: no event or other session names the cwd of {project}"
        );
    }
    Ok(header)
}

fn collect_event_facts(
    file: &File,
    generation: Generation,
    id: &str,
    is_in_project: &(dyn Fn(&str) -> bool + Sync),
) -> Result<EventFacts> {
    let mut facts = EventFacts::default();
    let mut record_event = |event: &Event| {
        facts.first_time = facts.first_time.or(event.time);
        if facts.cwd.is_none() {
            facts.cwd = list_directories(event).into_iter().find(|cwd| is_in_project(cwd));
        }
        match event.kind {
            Kind::EndSeed if event.is_fork_boundary() => {
                (facts.is_seeded, facts.is_subagent) = (true, false)
            }
            Kind::Descriptor => facts.is_subagent = true,
            Kind::Delivery if !event.data.get("sessionId").equals_str(id) => {
                facts.origin_id = event.data.get("sessionId").get_string()
            }
            _ => {}
        }
    };
    recovery::read_recoverable_lines(file, generation.is_compressed, |line| {
        let bytes = line.bytes.unwrap_or_default();
        _ = Event::parse_and_visit(bytes, Span::default(), generation.version, &mut record_event);
        Ok(())
    })?;
    Ok(facts)
}

/// Returns the `cwd` members of `event`, and the quoted absolute paths in a message that DSH injected.
fn list_directories(event: &Event) -> Vec<String> {
    static QUOTED_PATH_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#""(?:/|[A-Za-z]:|\\\\)(?:[^"\\\n]|\\.)*""#).expect("the regex is valid")
    });
    let members = [event.data.get("cwd"), event.data.get_path(&["meta", "cwd"])];
    let mut directories: Vec<_> = members.iter().filter_map(|cwd| cwd.get_string()).collect();
    if message::get_source_kind(event.get_message()) == "runtime-context" {
        for text in message::iter_blocks(event.get_message())
            .filter_map(|block| block.get("text").get_text())
        {
            let matches = QUOTED_PATH_PATTERN.find_iter(&text);
            directories.extend(
                matches.filter_map(|path| serde_json::from_str::<String>(path.as_str()).ok()),
            );
        }
    }
    directories
}
