//! A log's first line.

use crate::{
    codec::{
        Span,
        json::{Document, Json, Patch},
    },
    error::{Result, fail},
};

pub const NEWEST_VERSION: u64 = 4;

#[derive(Clone, Debug)]
pub struct Header {
    /// The source line, without its LF.
    pub line: Vec<u8>,
    pub version: u64,
    pub id: String,
    pub created_at: u64,
    pub cwd: Option<String>,
    pub parent_id: Option<String>,
    /// A user's fork also has a `parent_id`, but is not a subagent.
    pub is_subagent: bool,
    pub is_seeded: bool,
    /// The number of inherited events, as recorded in formats v0 and v1.
    pub seed_length: u64,
}

impl Header {
    pub fn is_header(json: Json) -> bool {
        json.get("type").equals_str("session") && !json.get("seq").exists()
    }

    /// Parses a header of any format version, including those newer than `NEWEST_VERSION`.
    pub fn parse(line: &[u8]) -> Result<Self> {
        let document = Document::parse(line);
        let json = document.as_ref().map_or(Json::MISSING, Document::get_root);
        if matches!(line.trim_ascii(), b"{" | b"[") {
            fail!(Refused, "the JSON spans multiple lines; pass it through `jq -c` first");
        } else if line.starts_with("\u{feff}".as_bytes()) {
            fail!(Refused, "the log starts with a byte-order mark, which DSH rejects");
        } else if !Self::is_header(json) {
            fail!(Refused, "not a DSH log: the first line is not a session header");
        }
        let (Some(version), Some(id)) = (json.get("version").as_u64(), json.get("id").get_string())
        else {
            fail!(Refused, "the header has no valid `version` or `id`");
        };
        Ok(Self {
            line: line.to_vec(),
            version,
            id,
            created_at: json.get("createdAt").as_u64().unwrap_or(0),
            cwd: json.get("cwd").get_string(),
            parent_id: json.get("parentSession").get_string(),
            is_subagent: json.get("origin").equals_str("subagent"),
            is_seeded: json.get("isSeeded").is_true() || json.get("seedLength").exists(),
            seed_length: json.get("seedLength").as_u64().unwrap_or(0),
        })
    }

    /// Returns the header's span in the text of a stored log.
    pub fn get_span(&self) -> Span {
        Span { start: 0, end: self.line.len() as u64 + 1 }
    }

    pub fn get_line_with_newline(&self) -> Vec<u8> {
        [&self.line, &b"\n"[..]].concat()
    }

    /// Returns a copy of the header with the edits of `build_patch` applied.
    pub fn apply_patch(&self, build_patch: impl FnOnce(Json, &mut Patch)) -> Result<Self> {
        let document = Document::parse(&*self.line).expect("the header line was already parsed");
        let mut patch = Patch::default();
        build_patch(document.get_root(), &mut patch);
        Self::parse(&patch.apply_to_value(document.get_root()))
    }

    /// Returns `parent_id` for a subagent, and `None` for other sessions, including forks.
    pub fn get_parent_id(&self) -> Option<&str> {
        self.parent_id.as_deref().filter(|_| self.is_subagent)
    }

    pub fn require_readable(&self) -> Result<()> {
        if self.version > NEWEST_VERSION {
            let version = self.version;
            fail!(
                TooNew,
                "format v{version} is newer than v{NEWEST_VERSION}; upgrade dsh-plumbing"
            );
        }
        Ok(())
    }

    /// Whether this format version lists subagents in catalog rows.
    pub fn has_catalog(&self) -> bool {
        self.version >= 3
    }

    /// Whether every DSH release that writes this format version takes the session lock.
    pub fn has_lock_support(&self) -> bool {
        self.version >= 2
    }

    pub fn is_editable(&self) -> bool {
        (3..=NEWEST_VERSION).contains(&self.version)
    }

    pub fn require_editable(&self) -> Result<()> {
        self.require_readable()?;
        if !self.is_editable() {
            let version = self.version;
            fail!(
                Refused,
                "format v{version} is too old to edit; open it once in a current DSH, after dsh-fsck --repair if that fails"
            );
        }
        Ok(())
    }
}
