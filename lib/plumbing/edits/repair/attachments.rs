//! Repairs image blocks whose file DSH cannot send, and changes no other block.

use serde_json::json;

use super::{Code, RepairChanges};
use crate::{
    codec::json::{Json, Patch, quote_string},
    error::Result,
    events::{Event, Kind, ParsedLine, message, reader::Fold},
    validation::images::{ImageDefect, ImageDefects},
};

pub struct AttachmentRepair<'a> {
    pub defects: &'a ImageDefects,
    pub changes: RepairChanges,
}

impl Fold for AttachmentRepair<'_> {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        let Some(event) = parsed_line.get_event() else { return Ok(()) };
        let mut patch = Patch::default();
        match event.kind {
            Kind::Message(_) => self.patch_images(event, &mut patch),
            Kind::ImageOffload => {
                let targets = event.data.get("targets").iter_items();
                targets.for_each(|target| self.patch_offloaded_indexes(target, &mut patch));
            }
            _ => {}
        }
        if !patch.is_empty() {
            self.changes.splices.replace_span(event.line.span, &patch.apply_to_line(event.json))?;
        }
        Ok(())
    }
}

impl AttachmentRepair<'_> {
    fn patch_images(&mut self, event: &Event, patch: &mut Patch) {
        let blocks = message::iter_blocks(event.get_message());
        for (index, block) in
            blocks.filter(|block| block.get("type").equals_str("image")).enumerate()
        {
            let attachment = block.get("attachment");
            let description = match self.defects.get(&(event.seq, index)) {
                None | Some(ImageDefect::Unreadable(_)) => continue,
                Some(ImageDefect::WrongMetadata(metadata)) => {
                    patch.set_member(attachment, "mediaType", quote_string(&metadata.media_type));
                    patch.set_member(attachment, "bytes", metadata.bytes.to_string());
                    patch.set_member(attachment, "width", metadata.width.to_string());
                    patch.set_member(attachment, "height", metadata.height.to_string());
                    "set the type and size of an image to those of its file"
                }
                Some(ImageDefect::Missing | ImageDefect::Corrupt) => {
                    let name = attachment.get("name").get_text().map(|name| format!(" {name}"));
                    let text =
                        format!("[the image{} is no longer available]", name.unwrap_or_default());
                    patch.replace_value(block, json!({"type": "text", "text": text}).to_string());
                    "replaced a missing or corrupt image with a line of text"
                }
            };
            self.changes.record_repair(Code::BadAttachment, Some(event.seq), description);
        }
    }

    /// An index counts only image blocks, so it decreases if an earlier image becomes text.
    fn patch_offloaded_indexes(&self, target: Json, patch: &mut Patch) {
        let Some(seq) = target.get("seq").as_u64() else { return };
        for value in target.get("imageIndexes").iter_items() {
            let Some(index) = value.as_u64().map(|index| index as usize) else { continue };
            let removed_count = (self.defects.range((seq, 0)..(seq, index)))
                .filter(|(_, defect)| matches!(defect, ImageDefect::Missing | ImageDefect::Corrupt))
                .count();
            patch.replace_value(value, (index - removed_count).to_string());
        }
    }
}
