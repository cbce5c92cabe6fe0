//! Writes plain text, or frames that end at line boundaries and can be decoded in parallel.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, Write},
    mem,
    thread::{self, JoinHandle},
};

use super::{frames::Encoder, parallel::THREAD_COUNT};
use crate::limits::MIB;

/// Each encoder allocates its own tables, so this keeps memory use independent of the core count.
const MAX_ENCODERS: usize = 4;

#[derive(Clone, Copy)]
pub struct CompressionOptions {
    pub level: i32,
    pub frame_text_bytes: usize,
}

impl CompressionOptions {
    /// Uses the same compression level as DSH.
    pub const DEFAULT: Self = Self { level: 3, frame_text_bytes: MIB / 2 };
}

/// The compression of one frame. The encoder and the buffers are reused for later frames.
struct CompressionJob {
    encoder: Encoder,
    text: Vec<u8>,
    frame: Vec<u8>,
}

impl CompressionJob {
    fn compress_frame(mut self) -> io::Result<Self> {
        self.encoder.encode_frame(&self.text, &mut self.frame).map(|()| self)
    }
}

pub struct Writer<'a> {
    file: &'a File,
    /// `None` for a plain file.
    compression: Option<CompressionOptions>,
    /// Whether the next line is the header, which DSH requires in a separate frame.
    pub is_at_header: bool,
    text: Vec<u8>,
    running_jobs: VecDeque<JoinHandle<io::Result<CompressionJob>>>,
    idle_jobs: Vec<CompressionJob>,
}

impl<'a> Writer<'a> {
    pub fn new(file: &'a File, is_compressed: bool) -> Self {
        Self::with_compression(file, is_compressed.then_some(CompressionOptions::DEFAULT))
    }

    pub fn with_compression(file: &'a File, compression: Option<CompressionOptions>) -> Self {
        let (text, running_jobs, idle_jobs) = Default::default();
        Self { file, compression, is_at_header: false, text, running_jobs, idle_jobs }
    }

    /// Moves the buffered text into a job, reusing an idle job if there is one.
    fn create_job(&mut self, compression: CompressionOptions) -> io::Result<CompressionJob> {
        let mut job = match self.idle_jobs.pop() {
            Some(job) => job,
            None => CompressionJob {
                encoder: Encoder::new(compression.level)?,
                text: vec![],
                frame: vec![],
            },
        };
        job.text.clear();
        mem::swap(&mut job.text, &mut self.text);
        Ok(job)
    }

    fn write_frame(&mut self, job: CompressionJob) -> io::Result<()> {
        self.file.write_all(&job.frame)?;
        self.idle_jobs.push(job);
        Ok(())
    }

    /// Joins the oldest jobs and writes their frames until at most `max_running_jobs` remain.
    fn drain_jobs(&mut self, max_running_jobs: usize) -> io::Result<()> {
        while self.running_jobs.len() > max_running_jobs {
            let oldest_job = self.running_jobs.pop_front().expect("the job queue is not empty");
            self.write_frame(oldest_job.join().expect("zstd does not panic")?)?;
        }
        Ok(())
    }

    fn end_frame(&mut self) -> io::Result<()> {
        let Some(compression) = self.compression.filter(|_| !self.is_at_header) else {
            return self.flush();
        };
        self.drain_jobs((MAX_ENCODERS - 1).min(*THREAD_COUNT))?;
        let job = self.create_job(compression)?;
        self.running_jobs.push_back(thread::Builder::new().spawn(|| job.compress_frame())?);
        Ok(())
    }
}

impl Write for Writer<'_> {
    fn write(&mut self, mut text: &[u8]) -> io::Result<usize> {
        let length = text.len();
        let frame_text_bytes =
            self.compression.unwrap_or(CompressionOptions::DEFAULT).frame_text_bytes;
        loop {
            let min_length = if self.is_at_header {
                0
            } else {
                frame_text_bytes.saturating_sub(self.text.len())
            };
            let line_end =
                text.get(min_length..).and_then(|remaining| memchr::memchr(b'\n', remaining));
            let Some(line_end) = line_end else {
                self.text.extend_from_slice(text);
                return Ok(length);
            };
            let (frame_lines, remaining) = text.split_at(min_length + line_end + 1);
            self.text.extend_from_slice(frame_lines);
            self.end_frame()?;
            text = remaining;
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.is_at_header = false;
        let Some(compression) = self.compression else {
            return self.file.write_all(&self.text).map(|()| self.text.clear());
        };
        let last_job = (!self.text.is_empty())
            .then(|| self.create_job(compression)?.compress_frame())
            .transpose()?;
        self.drain_jobs(0)?;
        last_job.map_or(Ok(()), |job| self.write_frame(job))
    }
}
