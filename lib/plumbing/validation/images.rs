//! The reference by which an image block names its attachment file.

use std::collections::BTreeMap;

use crate::codec::json::Json;

/// The properties that DSH compares with the file before each request.
#[derive(Clone, PartialEq, Eq)]
pub struct ImageMetadata {
    pub media_type: String,
    pub bytes: u64,
    pub width: u64,
    pub height: u64,
}

#[derive(Clone)]
pub struct ImageReference {
    /// The file's SHA-256 in lowercase hex, or `None` if `attachmentId` is malformed.
    pub hash: Option<String>,
    pub metadata: ImageMetadata,
    /// Whether DSH sends a text in place of the image.
    pub is_offloaded: bool,
}

/// An image that the next request would send.
pub struct SentImage {
    pub seq: u64,
    /// Its index among the images of its message.
    pub index: usize,
    pub reference: ImageReference,
}

/// Maps the seq and index of a [`SentImage`] to its defect.
pub type ImageDefects = BTreeMap<(u64, usize), ImageDefect>;

#[derive(Clone)]
pub enum ImageDefect {
    Missing,
    /// The file exists, but its content does not have the hash or is not an image.
    Corrupt,
    /// The file cannot be read, for the given reason.
    Unreadable(String),
    /// The file is intact, and has this metadata instead of that in the reference.
    WrongMetadata(ImageMetadata),
}

impl ImageReference {
    pub fn from_block(block: Json) -> Self {
        let attachment = block.get("attachment");
        let id = attachment.get("attachmentId").get_text().unwrap_or_default();
        let is_hash = |hash: &&str| {
            hash.len() == 64 && hash.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        };
        let [bytes, width, height] =
            ["bytes", "width", "height"].map(|key| attachment.get(key).as_u64().unwrap_or(0));
        let media_type = attachment.get("mediaType").get_string().unwrap_or_default();
        Self {
            hash: id.strip_prefix("sha256:").filter(is_hash).map(Into::into),
            metadata: ImageMetadata { media_type, bytes, width, height },
            is_offloaded: block.get("offloaded").is_true(),
        }
    }
}
