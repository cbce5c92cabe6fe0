//! Attributes DSH's temporary files to a session. A spill directory is named after its session. A
//! job's output file and a diff directory are not, so they are matched by modification time.

use std::{
    collections::{BTreeSet, HashMap},
    fs::{self, File},
    ops::RangeInclusive,
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};

use super::SessionFiles;
use crate::{
    codec::{chunks::Source, lines},
    error::{PathContext, Result},
    events::{Event, Kind, ParseDepth, ParsedLine, reader::Fold},
    fs::{paths, to_epoch_ms},
    home::{
        external_files::{self, FileReferences},
        processes,
        session_graph::SessionGraph,
    },
};

/// A file's time can precede an event's by the file system's resolution, and DSH finishes writing
/// shortly after the event.
const TIME_TOLERANCE_MS: [i64; 2] = [50, 2000];

/// DSH's temporary files of all sessions.
pub struct TempPaths {
    pub spill_files: Vec<PathBuf>,
    pub diff_directories: Vec<PathBuf>,
}

impl SessionGraph {
    pub fn list_temp_paths(&self) -> &TempPaths {
        self.temp_paths.get_or_init(|| TempPaths {
            spill_files: external_files::list_spill_files(self.get_home()),
            diff_directories: external_files::list_diff_directories(),
        })
    }
}

/// The files that events reference, and the times at which their turns and jobs ran.
#[derive(Default)]
pub struct FileUsage {
    pub references: FileReferences,
    turn_periods: Vec<RangeInclusive<i64>>,
    job_periods: HashMap<Vec<u8>, RangeInclusive<i64>>,
    is_turn_open: bool,
}

impl Fold for FileUsage {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        match parsed_line.get_event() {
            // The temporary files of inherited events belong to the origin.
            Some(event) if event.is_fork_boundary() => {
                let attachment_hashes = std::mem::take(&mut self.references.attachment_hashes);
                *self = Self::default();
                self.references.attachment_hashes = attachment_hashes;
            }
            Some(event) => self.record_event(event),
            None => self.references.collect_references(parsed_line.get_line().bytes),
        }
        Ok(())
    }
}

fn read_modified_ms(path: &Path) -> Option<i64> {
    fs::metadata(path).and_then(|metadata| metadata.modified()).ok().map(to_epoch_ms)
}

fn was_modified_in<'a>(
    path: &Path,
    mut periods: impl Iterator<Item = &'a RangeInclusive<i64>>,
) -> bool {
    let [before_ms, after_ms] = TIME_TOLERANCE_MS;
    read_modified_ms(path).is_some_and(|time| {
        periods
            .any(|period| time + before_ms >= *period.start() && time - after_ms <= *period.end())
    })
}

impl FileUsage {
    pub fn record_event(&mut self, event: &Event) {
        self.references.collect_references(event.line.bytes);
        let Some(time) = event.time else { return };
        if event.kind == Kind::TurnStart {
            self.turn_periods.push(time..=time);
        } else if let Some(period) = self.turn_periods.last_mut().filter(|_| self.is_turn_open) {
            *period = *period.start()..=time;
        }
        self.is_turn_open =
            event.kind == Kind::TurnStart || self.is_turn_open && event.kind != Kind::TurnEnd;
        let end_time = match &*event.event_type {
            b"job/registered" => i64::MAX,
            b"job/settled" => time,
            _ => return,
        };
        let job_id = event.data.get("jobId").get_string_bytes().into_owned();
        let period = self.job_periods.entry(job_id).or_insert(time..=time);
        *period = *period.start()..=end_time;
    }

    /// Returns the output files that were last written while one of the jobs ran, and that no log
    /// of `graph` references.
    pub fn list_job_output_files(&self, graph: &SessionGraph) -> Result<Vec<PathBuf>> {
        let mut files = graph.list_temp_paths().spill_files.clone();
        files.retain(|path| {
            let name = paths::get_file_name(path);
            let Some(suffix) = name.strip_prefix(external_files::JOB_OUTPUT_PREFIX) else {
                return false;
            };
            // A job without an end was interrupted, so a running DSH did not write its output.
            let is_possible = |period: &&RangeInclusive<i64>| {
                *period.end() < i64::MAX
                    || !(processes::list_dsh_process_ids(graph.get_home()).iter())
                        .any(|pid| suffix.starts_with(&format!("{pid}-")))
            };
            was_modified_in(path, self.job_periods.values().filter(is_possible))
                && !self.references.has_spill_file(path)
        });
        for log in if files.is_empty() { Vec::new() } else { graph.list_stored_logs()? } {
            let (path, mut references) = (&log.session.log_path, FileReferences::default());
            let file = File::open(path).with_path_context(path)?;
            lines::read_line_batches(Source::from_stored_file(&file)?, |text| {
                references.collect_references(text);
                Ok(())
            })
            .with_path_context(path)?;
            files.retain(|path| !references.has_spill_file(path));
        }
        Ok(files)
    }

    /// Returns the diff directories in which every file was written during one of the turns.
    fn list_diff_directories(&self, graph: &SessionGraph) -> Vec<PathBuf> {
        let mut directories = graph.list_temp_paths().diff_directories.clone();
        directories.retain(|directory| {
            let files = ["captures", "objects"]
                .map(|name| paths::list_files_recursively(&directory.join(name), &mut Vec::new()))
                .concat();
            !files.is_empty()
                && files.iter().all(|path| was_modified_in(path, self.turn_periods.iter()))
        });
        directories
    }
}

impl SessionFiles<'_> {
    /// Reads its logs in the home and the trash. An unreadable log contributes nothing.
    fn read_file_usages(&self) -> Result<&[FileUsage]> {
        let logs = self.list_logs()?;
        let depth = ParseDepth::OutlineAnd(&|kind, _: &[u8]| kind == Kind::Other);
        Ok(self.file_usages.get_or_init(|| {
            logs.iter().flat_map(|log| log.fold_log(depth, |_| FileUsage::default())).collect()
        }))
    }

    /// Returns the attachments that it references, which other sessions may share.
    pub fn list_attachments(&self) -> Result<BTreeSet<PathBuf>> {
        let mut files = BTreeSet::new();
        for usage in self.read_file_usages()? {
            files.extend(usage.references.list_attachment_files(self.graph.get_home())?);
        }
        Ok(files)
    }

    /// Returns the files with the complete output of its tool calls and jobs.
    pub fn list_spill_files(&self) -> Result<BTreeSet<PathBuf>> {
        let digest = Sha256::digest(self.id);
        let digits: String = digest[..6].iter().map(|byte| format!("{byte:02x}")).collect();
        let (mut files, other_files): (BTreeSet<_>, BTreeSet<_>) =
            (self.graph.list_temp_paths().spill_files.iter().cloned())
                .partition(|path| paths::get_parent(path).ends_with(format!("session-{digits}")));
        let job_output_files: Vec<_> = (other_files.into_iter())
            .filter(|path| {
                paths::get_file_name(path).starts_with(external_files::JOB_OUTPUT_PREFIX)
            })
            .collect();
        for usage in if job_output_files.is_empty() { &[] } else { self.read_file_usages()? } {
            let is_referenced = |path: &&PathBuf| usage.references.has_spill_file(path);
            files.extend(job_output_files.iter().filter(is_referenced).cloned());
            files.extend(usage.list_job_output_files(self.graph)?);
        }
        Ok(files)
    }

    /// Returns the directories with the copies of edited files from which DSH shows its diffs.
    pub fn list_diff_directories(&self) -> Result<BTreeSet<PathBuf>> {
        if self.graph.list_temp_paths().diff_directories.is_empty() {
            return Ok(BTreeSet::new());
        }
        let usages = self.read_file_usages()?.iter();
        Ok(usages.flat_map(|usage| usage.list_diff_directories(self.graph)).collect())
    }
}
