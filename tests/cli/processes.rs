//! Detection of a running DSH that has no plugin and holds no lock.

use std::{
    env::consts::EXE_SUFFIX,
    fs,
    io::Write,
    process::{Child, Command, Stdio},
};

use crate::support::{Home, get_executable_path};

/// A copy of dsh-turns under another name, which waits for the end of its stdin.
struct FakeProcess(Child);

impl FakeProcess {
    fn start_process(
        home: &Home,
        (program, argument): (&str, &str),
        configure: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Self {
        let path = home.temp_directory.path().join(format!("{program}{EXE_SUFFIX}"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        if !path.exists() {
            fs::hard_link(get_executable_path("dsh-turns"), &path)
                .or_else(|_| fs::copy(get_executable_path("dsh-turns"), &path).map(drop))
                .unwrap();
        }
        let mut command = home.build_program_command(path);
        command.args(["--grep", argument, "-"]).stdin(Stdio::piped());
        let mut child =
            configure(&mut command).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        // This exceeds the pipe's buffer, so it returns only after the process has started.
        child.stdin.as_mut().unwrap().write_all(&[b"{", &*vec![b' '; 1 << 17]].concat()).unwrap();
        Self(child)
    }

    fn is_detected(&mut self, home: &Home) -> bool {
        let records = home.run_command("dsh-setup").expect_records();
        assert!(self.0.try_wait().unwrap().is_none(), "the fake process has exited");
        records.iter().any(|record| record["pid"] == self.0.id())
    }
}

impl Drop for FakeProcess {
    fn drop(&mut self) {
        // `wait` closes stdin first.
        self.0.wait().unwrap();
    }
}

const PYPI_COMMAND: (&str, &str) = ("deepseek_harness_runtime/runtime/host", "web");

#[test]
#[cfg_attr(windows, ignore = "Wine does not provide the command line of another process")]
fn each_kind_of_dsh_installation_is_detected() {
    let home = Home::new();
    for (command, is_dsh) in [
        (("node", "/lib/node_modules/@deepseek-ai/dsh/lib/bin.js"), true),
        (("node", r"C:\npm\node_modules\@deepseek-ai\dsh\lib\bin.js"), true),
        (("node", "/usr/local/bin/dsh"), true),
        (PYPI_COMMAND, true),
        (("DeepSeek Harness", "web"), true),
        (("DSH Desktop", "web"), true),
        (("DSH Desktop", "--type=renderer"), false),
        (("node", "server.js"), false),
        (("man", "dsh"), false),
        (("less", "deepseek-harness.md"), false),
    ] {
        let mut process = FakeProcess::start_process(&home, command, |command| command);
        assert_eq!(process.is_detected(&home), is_dsh, "{command:?}");
    }
}

#[test]
fn dsh_home_is_resolved_in_the_context_of_its_process() {
    let home = Home::new();
    for (dsh_home, is_same_home) in
        [("~/home", true), ("..", true), ("../sessions/..", true), ("home", false), (" ", false)]
    {
        let mut process = FakeProcess::start_process(&home, PYPI_COMMAND, |command| {
            command.envs(["HOME", "USERPROFILE"].map(|name| (name, home.temp_directory.path())));
            command.env("DSH_HOME", dsh_home).current_dir(home.path.join("sessions"))
        });
        assert_eq!(process.is_detected(&home), is_same_home, "DSH_HOME={dsh_home}");
    }
}

#[test]
fn registry_of_idle_dsh_is_updated_only_after_it_exits() {
    let home = Home::with_plain_session();
    home.write_registry("/root", &["plain"]);
    let initial_state = home.read_registry_state();
    let process =
        FakeProcess::start_process(&home, PYPI_COMMAND, |command| command.env("DSH_HOME", "home"));
    home.run_command("dsh-rm-session plain").assert_success();
    assert_eq!(home.read_registry_state(), initial_state);
    drop(process);
    home.run_command("dsh-gc --all").assert_success();
    assert_eq!(home.read_registry_state(), serde_json::json!([{}, [], []]));
}
