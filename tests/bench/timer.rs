//! Times shell commands against a baseline, alternating so that system noise affects both equally.

use std::{fs, path::Path, process::Stdio, time::Instant};

use crate::support::Home;

pub const DECOMPRESS: &str = "zstd -dc --no-asyncio $LOG";
pub const DECOMPRESS_AND_COPY: &str =
    "zstd -dc --no-asyncio $LOG; dd if=$LOG of=copy bs=1M conv=fsync 2>&1";

pub struct CommandTimer<'a> {
    pub home: &'a Home,
    /// The value of `$LOG` in each script.
    pub log_path: &'a Path,
    pub round_count: usize,
}

impl CommandTimer<'_> {
    /// Runs `script`, asserts that it succeeds, and returns its duration in milliseconds.
    pub fn run_script(&self, script: &str) -> f64 {
        let mut shell = self.home.build_program_command("sh");
        shell.args(["-ec", script]).env("LOG", self.log_path).stdout(Stdio::null());
        let start = Instant::now();
        assert!(shell.status().unwrap().success(), "{script}");
        start.elapsed().as_secs_f64() * 1e3
    }

    /// Returns the peak resident memory of the largest process of `script`, in MB.
    fn measure_memory(&self, script: &str) -> f64 {
        self.run_script(&format!(
            "env time -f %M -o rss sh -ec '{}'",
            script.replace('\'', r"'\''")
        ));
        let kilobytes = fs::read_to_string(self.home.temp_directory.path().join("rss")).unwrap();
        kilobytes.trim().parse::<f64>().unwrap() * 1024.0 / 1e6
    }

    /// Saves a snapshot of the home, which is restored before each round of an edit.
    pub fn save_snapshot(&self) {
        self.run_script("rm -rf kept; cp -a home kept");
    }

    pub fn restore_snapshot(&self) {
        self.run_script("rm -rf home copy; cp -a kept home; sync");
    }

    pub fn bench_read(&self, script: &str, baseline: &str, target_ratio: Option<f64>) {
        self.compare_with_baseline(script, baseline, target_ratio, || ());
    }

    pub fn bench_edit(&self, script: &str, baseline: &str, target_ratio: Option<f64>) {
        self.compare_with_baseline(script, baseline, target_ratio, || self.restore_snapshot());
        self.restore_snapshot();
    }

    /// Returns the duration of the fastest round in milliseconds, and the peak memory in MB.
    pub fn measure_script(&self, script: &str, prepare: impl Fn()) -> (f64, f64) {
        prepare();
        let memory_mb = self.measure_memory(script);
        let run_round = |_| {
            prepare();
            self.run_script(script)
        };
        ((0..self.round_count).map(run_round).fold(f64::INFINITY, f64::min), memory_mb)
    }

    fn compare_with_baseline(
        &self,
        script: &str,
        baseline: &str,
        target_ratio: Option<f64>,
        prepare: impl Fn(),
    ) {
        prepare();
        let memory_mb = self.measure_memory(script);
        let mut script_times = Vec::new();
        let mut baseline_times = Vec::new();
        for _ in 0..self.round_count {
            prepare();
            baseline_times.push(self.run_script(baseline));
            // Prepare again, or only the baseline would write its copy into recently freed pages.
            prepare();
            script_times.push(self.run_script(script));
        }
        let [script_ms, baseline_ms] = [script_times, baseline_times].map(|mut times| {
            times.sort_by(f64::total_cmp);
            times[times.len() / 2]
        });
        let target_status = match target_ratio {
            Some(max_ratio) if script_ms > max_ratio * baseline_ms => format!("{max_ratio} MISSED"),
            Some(max_ratio) => max_ratio.to_string(),
            None => "-".into(),
        };
        let baseline = match baseline {
            DECOMPRESS => "Z",
            DECOMPRESS_AND_COPY => "Z+copy",
            _ => "other",
        };
        let ratio = script_ms / baseline_ms;
        println!(
            "{script_ms:8.1} {baseline_ms:8.1} {ratio:6.2} {baseline:<7}{target_status:<11}{memory_mb:4.0}  {script}"
        );
    }
}

pub fn print_heading(title: &str) {
    println!("\n{title}\n      ms  base ms  ratio base   target       MB  command");
}
