//! Buffers a stream as normalized text in an unnamed private file, so it can be read repeatedly.

use std::{
    fs::File,
    io::{BufWriter, Read, Seek, Write},
};

use crate::{
    codec::{Layout, chunks::Source, lines},
    error::{PathContext, Result},
};

pub struct Spool {
    pub file: File,
    /// The layout of the input stream, not of `file`.
    pub layout: Layout,
}

impl Spool {
    pub fn from_stream(stream: impl Read + Send) -> Result<Self> {
        let temp_directory = std::env::temp_dir();
        let file = tempfile::tempfile().with_path_context(&temp_directory)?;
        let mut writer = BufWriter::with_capacity(256 << 10, &file);
        let layout = lines::read_lines(Source::from_stream(stream)?, &|_| false, &mut |line| {
            writer
                .write_all(line.bytes)
                .and_then(|()| writer.write_all(b"\n"))
                .with_path_context(&temp_directory)
        })?;
        writer.flush().with_path_context(&temp_directory)?;
        drop(writer);
        Ok(Self { file, layout })
    }

    pub fn rewind_file(&self) -> Result<&File> {
        (&self.file).rewind()?;
        Ok(&self.file)
    }
}
