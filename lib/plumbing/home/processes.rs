//! Finds the running DSH processes and their homes. A DSH without open sessions holds no lock.

use std::{
    env,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

use super::{DEFAULT_HOME_DIRECTORY, Home};
use crate::fs::paths;

pub struct DshProcess {
    pub pid: u32,
    /// The home as the process spells it, or `None` if its environment is not readable.
    pub home: Option<Home>,
    /// Whether the process has another namespace of locks, which is possible only on Windows.
    pub is_in_other_logon_session: bool,
}

impl DshProcess {
    pub fn may_use_home(&self, home: &Home) -> bool {
        match &self.home {
            Some(process_home) => {
                paths::is_same_path(&process_home.directory, &home.directory)
                    || paths::is_same_path(&process_home.sessions_root, &home.sessions_root)
            }
            // On Windows it is an elevated process of this user. On Unix it is another user's.
            None => cfg!(windows),
        }
    }
}

pub fn list_dsh_process_ids(home: &Home) -> Vec<u32> {
    let processes = scan_dsh_processes().into_iter();
    processes.filter(|process| process.may_use_home(home)).map(|process| process.pid).collect()
}

/// Returns the DSH processes of all homes. A command that locks many sessions reuses one scan for
/// less time than DSH needs to start.
pub fn list_recent_dsh_processes() -> Arc<[DshProcess]> {
    const MAX_SCAN_AGE: Duration = Duration::from_millis(500);
    static LAST_SCAN: Mutex<Option<(Arc<[DshProcess]>, Instant)>> = Mutex::new(None);
    let mut last_scan = LAST_SCAN.lock().unwrap();
    last_scan.take_if(|(_, time)| time.elapsed() > MAX_SCAN_AGE);
    last_scan.get_or_insert_with(|| (scan_dsh_processes().into(), Instant::now())).0.clone()
}

/// Reads every command line, and then the environment of only the DSH processes.
fn scan_dsh_processes() -> Vec<DshProcess> {
    let Ok(mut system) = System::new() else { return Vec::new() };
    let no_fields = ProcessRefreshKind::nothing().without_tasks();
    let fields = no_fields.with_cmd(UpdateKind::Always).with_exe(UpdateKind::Always);
    system.refresh_processes_specifics(ProcessesToUpdate::All, false, fields);
    let processes = system.processes().values();
    let mut pids = Vec::from_iter(processes.filter(|it| is_dsh_process(it)).map(Process::pid));
    pids.sort();
    let fields = no_fields.with_environ(UpdateKind::Always).with_cwd(UpdateKind::Always);
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&pids), true, fields);

    let get_logon_session = |pid| system.process(pid).and_then(Process::session_id);
    let build_process = |process: &Process| DshProcess {
        pid: process.pid().as_u32(),
        home: find_home_directory(process).map(Home::from_directory),
        is_in_other_logon_session: cfg!(windows)
            && process.session_id() != get_logon_session(Pid::from_u32(std::process::id())),
    };
    // On Windows, only the executable's path is readable for another user's process.
    let is_readable =
        |process: &&Process| !(process.cmd().is_empty() && process.environ().is_empty());
    let processes = pids.iter().filter_map(|&pid| system.process(pid));
    processes.filter(is_readable).map(build_process).collect()
}

/// Recognizes the npm package, the PyPI package and the desktop apps.
fn is_dsh_process(process: &Process) -> bool {
    const INTERPRETERS: [&str; 4] = ["bun", "node", "nodejs", "sh"];
    // Wine provides the executable's path but no command line.
    let (program, arguments) = process.cmd().split_at(process.cmd().len().min(1));
    let normalize_path = |path: &OsStr| path.to_string_lossy().to_lowercase().replace('\\', "/");
    let get_name = |path: &str| {
        paths::get_file_name(path.as_ref()).trim_suffix(".exe").replace(['-', '_', ' '], "")
    };
    let is_dsh_program = |path: &str| {
        let name = get_name(path);
        name == "dsh"
            || name.starts_with("deepseekharness")
            || name.starts_with("dshdesktop")
            || path.contains("/deepseek_harness_runtime/")
    };
    let programs = program.iter().map(Path::new).chain(process.exe());
    let programs = Vec::from_iter(programs.map(|path| normalize_path(path.as_os_str())));
    let is_interpreter = |path: &String| INTERPRETERS.contains(&&*get_name(path));
    let operands = arguments.iter().map(|argument| normalize_path(argument));
    let operands = Vec::from_iter(operands.filter(|argument| !argument.starts_with('-')));
    let is_launcher = programs.iter().any(is_interpreter)
        && operands.first().is_some_and(|script| get_name(script) == "dsh");
    let is_package_script =
        |path: &String| path.contains("@deepseek-ai/dsh/") && path.ends_with("js");
    !is_electron_helper(arguments)
        && (programs.iter().any(|path| is_dsh_program(path))
            || is_launcher
            || operands.iter().any(is_package_script))
}

/// Whether `arguments` are those of a renderer or another child process that cannot run DSH.
fn is_electron_helper(arguments: &[OsString]) -> bool {
    let has_flag = |prefix| arguments.iter().any(|it| it.to_string_lossy().starts_with(prefix));
    has_flag("--type=") && !has_flag("--utility-sub-type=node.")
}

/// Resolves `DSH_HOME` as `process` does, with its user directory and its working directory.
fn find_home_directory(process: &Process) -> Option<PathBuf> {
    let variables = Vec::from_iter(process.environ().iter().map(|it| it.to_string_lossy()));
    let get_path_variable = |expected_name: &str| {
        let mut pairs = variables.iter().filter_map(|variable| variable.split_once('='));
        let (_, value) = pairs.find(|(name, _)| {
            *name == expected_name || cfg!(windows) && name.eq_ignore_ascii_case(expected_name)
        })?;
        (!value.trim().is_empty()).then(|| PathBuf::from(value))
    };
    variables.first()?;
    let directory = get_path_variable("DSH_HOME").unwrap_or(DEFAULT_HOME_DIRECTORY.into());
    let directory = match directory.strip_prefix("~") {
        Ok(relative_path) => get_path_variable(if cfg!(windows) { "USERPROFILE" } else { "HOME" })
            .or_else(env::home_dir)?
            .join(relative_path),
        Err(_) if directory.is_absolute() => directory,
        Err(_) => process.cwd()?.join(directory),
    };
    paths::make_absolute(&directory).ok()
}
