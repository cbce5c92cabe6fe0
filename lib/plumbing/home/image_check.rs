//! Compares the images that a request would send with their files, as DSH does before it sends one.
//!
//! An uploaded file needs no check, because DSH sends only its path.

use std::{
    collections::HashMap,
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use imagesize::ImageType;
use sha2::{Digest, Sha256};

use crate::{
    limits::MIB,
    model::History,
    validation::{
        Code, Finding,
        images::{ImageDefect, ImageDefects, ImageMetadata, SentImage},
        next_request::build_message_finding,
    },
};

/// A larger file is reported as unreadable. DSH stores much smaller images.
const MAX_IMAGE_BYTES: u64 = 128 * MIB as u64;

/// Returns the defects of `images`, each read from the first of `directories` that has its file.
pub fn find_image_defects(directories: &[PathBuf], images: &[SentImage]) -> ImageDefects {
    let mut metadata_by_hash = HashMap::new();
    let mut find_defect = |SentImage { reference, .. }: &SentImage| {
        let Some(hash) = &reference.hash else { return Some(ImageDefect::Missing) };
        let read_file = || {
            let mut results = directories.iter().map(|directory| read_metadata(directory, hash));
            let result = results.find(|result| !matches!(result, Err(ImageDefect::Missing)));
            result.unwrap_or(Err(ImageDefect::Missing))
        };
        match metadata_by_hash.entry(hash.clone()).or_insert_with(read_file).clone() {
            Ok(metadata) => (!is_equivalent(&metadata, &reference.metadata))
                .then_some(ImageDefect::WrongMetadata(metadata)),
            Err(defect) => Some(defect),
        }
    };
    images
        .iter()
        .filter_map(|image| Some(((image.seq, image.index), find_defect(image)?)))
        .collect()
}

/// The orientation tag of a JPEG or WebP file can swap its width and height.
fn is_equivalent(actual: &ImageMetadata, expected: &ImageMetadata) -> bool {
    let rotated = ImageMetadata { width: actual.height, height: actual.width, ..actual.clone() };
    actual == expected
        || rotated == *expected && ["image/jpeg", "image/webp"].contains(&&*actual.media_type)
}

fn read_metadata(directory: &Path, hash: &str) -> Result<ImageMetadata, ImageDefect> {
    let path = directory.join("objects").join(&hash[..2]).join(hash);
    let convert_error = |error: std::io::Error| match error.kind() {
        ErrorKind::NotFound => ImageDefect::Missing,
        _ => ImageDefect::Unreadable(error.to_string()),
    };
    let file = fs::metadata(&path).map_err(convert_error)?;
    if !file.is_file() || file.len() > MAX_IMAGE_BYTES {
        return Err(ImageDefect::Unreadable("not a regular file of at most 128 MiB".into()));
    }
    let content = fs::read(&path).map_err(convert_error)?;
    let digest: String =
        Sha256::digest(&content).iter().map(|byte| format!("{byte:02x}")).collect();
    let media_type = match imagesize::image_type(&content).ok().filter(|_| digest == hash) {
        Some(ImageType::Png) => "image/png",
        Some(ImageType::Jpeg) => "image/jpeg",
        Some(ImageType::Webp) => "image/webp",
        Some(ImageType::Gif) => "image/gif",
        _ => return Err(ImageDefect::Corrupt),
    };
    let size = imagesize::blob_size(&content).map_err(|_| ImageDefect::Corrupt)?;
    let [bytes, width, height] = [content.len(), size.width, size.height].map(|count| count as u64);
    Ok(ImageMetadata { media_type: media_type.into(), bytes, width, height })
}

/// Returns a finding that describes the first of `defects`, and names the turns of all.
pub fn build_finding(history: &History, defects: &ImageDefects) -> Option<Finding> {
    let description = match defects.values().next()? {
        ImageDefect::Missing => "is missing".into(),
        ImageDefect::Corrupt => "is corrupt".into(),
        ImageDefect::Unreadable(reason) => format!("cannot be read: {reason}"),
        ImageDefect::WrongMetadata(_) => "has another type or size than its reference".into(),
    };
    let ids: Vec<_> =
        defects.keys().filter_map(|&(seq, _)| history.surface.find_by_seq(seq)).collect();
    let description = format!("an image whose file {description}");
    let mut finding = build_message_finding(history, Code::BadAttachment, &ids, &description)?;
    finding.message += ", so every turn fails if the model accepts images";
    Some(finding)
}
