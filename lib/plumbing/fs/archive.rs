//! Unpacks a ZIP archive into a private temporary directory.

use std::{
    fs::{self, File},
    io::{self, BufReader, Read},
    path::{Path, PathBuf},
};

use tempfile::TempDir;
use zip::ZipArchive;

use super::{paths, platform};
use crate::error::{Result, fail};

/// dsh-mv-session(1) documents the same values.
const MAX_UNPACKED_BYTES: u64 = 4 << 30;
const MAX_ENTRY_COUNT: usize = 100_000;

pub fn is_archive(path: &Path) -> bool {
    let mut signature = [0; 2];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut signature)).is_ok()
        && signature == *b"PK"
}

/// Returns the temporary directory, and the directory in it that has the entries. Checks every
/// entry before it unpacks any.
pub fn unpack_archive(path: &Path) -> Result<(TempDir, PathBuf)> {
    let mut archive =
        ZipArchive::new(BufReader::new(File::open(path)?)).map_err(io::Error::from)?;
    if archive.len() > MAX_ENTRY_COUNT {
        fail!(Limit, "the archive exceeds the limit of {MAX_ENTRY_COUNT} entries");
    }
    let (mut files, mut total_bytes) = (Vec::new(), 0u64);
    for index in 0..archive.len() {
        let entry = archive.by_index_data(index).map_err(io::Error::from)?;
        let name = entry.name().map_err(io::Error::from)?;
        let Some(relative_path) = parse_entry_name(&name) else {
            fail!(Refused, "the entry {name:?} has a path outside the archive")
        };
        total_bytes = total_bytes.saturating_add(entry.size());
        if entry.is_symlink() {
            fail!(Refused, "the entry {name:?} is a symbolic link");
        } else if total_bytes > MAX_UNPACKED_BYTES {
            let limit = MAX_UNPACKED_BYTES >> 30;
            fail!(Limit, "the archive exceeds the limit of {limit} GiB unpacked");
        } else if !entry.is_dir() {
            files.push((index, relative_path, entry.size()));
        }
    }
    let temp_directory = tempfile::Builder::new().prefix("dsh-plumbing-import-").tempdir()?;
    let root = paths::make_absolute(&temp_directory.path().join("archive"))?;
    platform::create_private_directory(&root)?;
    for (index, relative_path, declared_bytes) in files {
        let mut unpack_entry = || -> Result<()> {
            let path = root.join(&relative_path);
            fs::create_dir_all(paths::get_parent(&path))?;
            let entry = archive.by_index(index).map_err(io::Error::from)?;
            let mut file = File::create_new(&path)?;
            if io::copy(&mut entry.take(declared_bytes + 1), &mut file)? != declared_bytes {
                fail!(Refused, "its size differs from the declared {declared_bytes} bytes");
            }
            Ok(())
        };
        unpack_entry().map_err(|error| error.with_context(format_args!("{relative_path:?}")))?;
    }
    Ok((temp_directory, root))
}

/// Returns `None` if `name` is absolute or has a `..` component on any operating system.
fn parse_entry_name(name: &str) -> Option<PathBuf> {
    let components = || name.split(['/', '\\']);
    let has_drive_letter = name.as_bytes().get(1) == Some(&b':');
    let is_relative = !name.starts_with(['/', '\\']) && !has_drive_letter;
    // DSH's image names have a colon, which on Windows would select a drive or a data stream.
    let escape_colons =
        |name: &str| if cfg!(windows) { name.replace(':', "_") } else { name.into() };
    (is_relative && components().all(|component| component.trim_end() != ".."))
        .then(|| components().map(escape_colons).collect())
}
