//! `cargo bench [-- SUITE...]`, with the suites sizes, large, small, giga, home, odd, tenfold, bulk
//! and plugin.
//!
//! Requires Linux with zstd, jq, GNU time and 5 GB of temporary space. The plugin suite also has
//! the requirements of the plugin tests. `DSH_BENCH_SEED` seeds the log generator. `DSH_BENCH_LOG`
//! is the path of a log of the session `big` to use instead of the generated large log.

mod log_generator;
mod scaling;
#[path = "../support/mod.rs"]
mod support;
mod timer;

use std::{env, fs, path::PathBuf};

use log_generator::LogGenerator;
use support::{Home, Session};
use timer::{CommandTimer, DECOMPRESS, DECOMPRESS_AND_COPY, print_heading};

const MB: usize = 1_000_000;
const SED_REWRITE: &str = "LC_ALL=C sed s,subagent/catalog,x, | zstd --no-asyncio >copy; sync copy";
const PIPELINE: &str = "dsh-cat-log big | dsh-tombstone -t 5 | dsh-write-log big";

fn main() {
    let seed = env::var("DSH_BENCH_SEED").map_or(1, |seed| seed.parse().unwrap());
    let selected_suites: Vec<_> =
        env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let suites: [(_, fn(u64)); 9] = [
        ("sizes", report_sizes),
        ("large", bench_large_log),
        ("small", bench_small_log),
        ("giga", bench_gigabyte_log),
        ("home", bench_home),
        ("odd", bench_edge_cases),
        ("tenfold", scaling::bench_scaling),
        ("bulk", scaling::bench_bulk_jobs),
        ("plugin", bench_plugin),
    ];
    for (name, run_suite) in suites {
        if selected_suites.is_empty()
            || selected_suites.iter().any(|selected_name| selected_name == name)
        {
            run_suite(seed);
        }
    }
}

fn report_sizes(_seed: u64) {
    println!("\n      MB  executable");
    let mut total_megabytes = 0.0;
    for source in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/bin")).unwrap() {
        let name = source.unwrap().path().file_stem().unwrap().to_str().unwrap().to_owned();
        let megabytes =
            fs::metadata(support::get_executable_path(&name)).unwrap().len() as f64 / 1e6;
        println!("{megabytes:8.2}  {name}");
        total_megabytes += megabytes;
    }
    println!("{total_megabytes:8.2}  in total");
}

/// Times each command. `target_ratios` overrides the targets of the light and the heavy readers.
fn bench_commands(timer: &CommandTimer, target_ratios: Option<[f64; 2]>) {
    let [light_target, heavy_target] = target_ratios.unwrap_or([0.5, 1.0]).map(Some);
    timer.run_script("dsh-tombstone big -t 2-3");
    timer.save_snapshot();
    for command in ["cat-log", "find-catalog", "trace"] {
        timer.bench_read(&format!("dsh-{command} big"), DECOMPRESS, light_target);
    }
    let get_heavy_target =
        |default_target| target_ratios.map_or(Some(default_target), |_| heavy_target);
    timer.bench_read("dsh-turns big", DECOMPRESS, get_heavy_target(0.6));
    timer.bench_read("dsh-steps big", DECOMPRESS, get_heavy_target(0.8));
    timer.bench_read("dsh-grep -i 'need+le' big || test $? = 1", DECOMPRESS, get_heavy_target(0.6));
    timer.bench_read("dsh-fsck $LOG", DECOMPRESS, get_heavy_target(0.7));
    timer.bench_read(
        "echo sk-0123456789abcdef | dsh-erase --secrets - --yes 2>&1",
        DECOMPRESS,
        get_heavy_target(1.0),
    );
    timer.bench_edit("dsh-tombstone big -t 5-9", DECOMPRESS, get_heavy_target(0.7));
    let rewrite_target = target_ratios.is_none().then_some(1.0);
    let child_id = timer.home.list_child_ids("big")[0].as_str().unwrap().to_owned();
    timer.bench_edit(
        &format!("dsh-retire big --child {child_id}"),
        DECOMPRESS_AND_COPY,
        rewrite_target,
    );
    timer.bench_edit("dsh-restore big -t 2-3", DECOMPRESS_AND_COPY, rewrite_target);
    timer.bench_edit("dsh-restore big -t 2", DECOMPRESS_AND_COPY, rewrite_target);
    timer.bench_edit("dsh-rm-subagent big --all-children", DECOMPRESS_AND_COPY, rewrite_target);
    // The generated turns can quote each other, which dsh-erase reports with status 1.
    timer.bench_edit(
        "dsh-erase big -t 5 --yes 2>&1 || test $? = 1",
        DECOMPRESS,
        get_heavy_target(2.0),
    );
}

fn bench_pipelines(timer: &CommandTimer) {
    timer.bench_read("dsh-cat-log big | dsh-turns", DECOMPRESS, Some(1.5));
    timer.bench_read("dsh-cat-log big | dsh-find-catalog", DECOMPRESS, Some(1.0));
    timer.bench_edit(PIPELINE, DECOMPRESS, None);
}

/// Stores the session `big`, with 100 MB of text.
fn store_large_log(home: &Home, seed: u64) -> PathBuf {
    let Some(log_path) = env::var_os("DSH_BENCH_LOG") else {
        return LogGenerator::from_source_code(seed).generate_log_with_subagents(home, 100 * MB);
    };
    let mut session = Session::new("big");
    session.header = home.run_with_args("dsh-cat-log --type none", &[&log_path]).expect_record();
    home.store_log(&session, &fs::read(log_path).unwrap())
}

fn bench_plugin(seed: u64) {
    let home = Home::new();
    store_large_log(&home, seed);
    print_heading("100 MB of text, open in DSH");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/bench/plugin.js");
    let mut node = home.build_program_command("node");
    node.arg(script)
        .arg(&home.path)
        .env("DSH_TEST_BIN", support::get_executable_path("dsh-turns").parent().unwrap());
    assert!(node.status().unwrap().success());
}

fn bench_large_log(seed: u64) {
    let home = Home::new();
    let log = store_large_log(&home, seed);
    let timer = CommandTimer { home: &home, log_path: &log, round_count: 11 };
    print_heading("100 MB of text");
    bench_commands(&timer, None);
    bench_pipelines(&timer);
    timer.bench_read("dsh-turns <$LOG", DECOMPRESS, None);
    timer.bench_read("dsh-turns $LOG", DECOMPRESS, Some(0.6));
    timer.bench_edit("dsh-tombstone $LOG -t 5-9", DECOMPRESS, Some(0.7));
    for flags in ["cat-log --surface", "cat-log --text", "cat-log -t last", "turns --grep needle"] {
        timer.bench_read(&format!("dsh-{flags} big"), DECOMPRESS, None);
    }
    timer.bench_read("dsh-cat-log big --squash", DECOMPRESS, None);
    timer.bench_read("dsh-grep --secrets big || test $? = 1", DECOMPRESS, Some(1.0));
    timer.bench_read("seq -f sk-%016g 1000 | dsh-erase --secrets - --yes 2>&1", DECOMPRESS, None);
    timer.bench_edit("dsh-tombstone big --target 8M", DECOMPRESS, Some(1.5));
    timer.bench_edit("dsh-restore --last", DECOMPRESS_AND_COPY, Some(1.0));
    timer.run_script("dsh-tombstone big --from 4");
    timer.bench_read("dsh-trace big --full", DECOMPRESS, None);
    timer.bench_read("dsh-trace big --grep needle", DECOMPRESS, None);
    timer.restore_snapshot();

    timer.bench_edit("dsh-mv-session big .", DECOMPRESS_AND_COPY, None);
    let timer = CommandTimer { round_count: 3, ..timer };
    timer.bench_edit("dsh-gc big", &format!("{DECOMPRESS} | zstd -9 >copy"), Some(0.6));
    print_heading("The same, packed");
    timer.run_script("dsh-gc big");
    timer.bench_read("dsh-gc big", DECOMPRESS, Some(0.2));
    for command in ["cat-log", "find-catalog", "trace", "turns", "steps", "fsck"] {
        let command_line = format!("dsh-{command} big");
        timer.bench_read(&command_line, &format!("{command_line} --home kept"), Some(1.0));
    }
    print_heading("The same, in one frame");
    timer.run_script("cp $LOG unedited; zstd -dc unedited | head -n 1 | zstd >$LOG");
    timer.run_script("zstd -dc unedited | tail -n +2 | zstd >>$LOG; mv kept framed");
    timer.save_snapshot();
    let child_id = home.list_child_ids("big")[0].as_str().unwrap().to_owned();
    for command in ["dsh-restore big -t 2-3", &format!("dsh-retire big --child {child_id}")] {
        timer.bench_edit(command, &format!("{DECOMPRESS} | {SED_REWRITE}"), Some(1.0));
    }
    timer.run_script("rm -r kept; mv framed kept");
    timer.restore_snapshot();

    print_heading("100 MB of text, on one core");
    for command in ["cat-log", "find-catalog", "turns", "fsck"] {
        timer.bench_read(&format!("taskset -c 0 dsh-{command} big"), DECOMPRESS, None);
    }
    print_heading("100 MB of text, with other tools");
    timer.bench_read(
        &format!("{DECOMPRESS} | LC_ALL=C grep -F subagent/catalog >copy"),
        DECOMPRESS,
        None,
    );
    timer.bench_read(
        &format!("{DECOMPRESS} | jq -c 'select(.type == \"turn/start\")'"),
        DECOMPRESS,
        None,
    );
    timer.bench_read(&format!("{DECOMPRESS} | {SED_REWRITE}"), DECOMPRESS_AND_COPY, None);
}

fn bench_small_log(seed: u64) {
    let home = Home::new();
    let log = LogGenerator::from_source_code(seed).generate_log_with_subagents(&home, 3 * MB);
    print_heading(&format!("{} kB on disk", fs::metadata(&log).unwrap().len() / 1000));
    let timer = CommandTimer { home: &home, log_path: &log, round_count: 51 };
    bench_commands(&timer, Some([1.0, 1.0]));
    timer.bench_read("dsh-cat-log big | dsh-turns", DECOMPRESS, None);
}

fn bench_gigabyte_log(seed: u64) {
    let home = Home::new();
    let log = LogGenerator::from_source_code(seed).generate_log_with_subagents(&home, 1000 * MB);
    let timer = CommandTimer { home: &home, log_path: &log, round_count: 5 };
    print_heading("1 GB of text");
    timer.run_script("cp $LOG unedited");
    bench_commands(&timer, None);
    bench_pipelines(&timer);

    print_heading("1 GB of text in one frame");
    timer.run_script("zstd -dc unedited | head -n 1 | zstd >$LOG");
    timer.run_script("zstd -dc unedited | tail -n +2 | zstd >>$LOG");
    bench_commands(&timer, Some([1.2, 1.5]));
    timer.bench_read(&format!("{DECOMPRESS} | {SED_REWRITE}"), DECOMPRESS_AND_COPY, None);
}

fn bench_home(seed: u64) {
    let home = Home::new();
    let mut generator = LogGenerator::from_source_code(seed);
    for index in 0..3000 {
        let id = format!("session-{:032x}", generator.random.u128(..));
        let mut session = Session::new(if index == 0 { "session-wanted" } else { &id });
        session.header["cwd"] = format!("/projects/{}", index % 40).into();
        let id = session.get_id().to_owned();
        home.write_cache_record(&id);
        let text_bytes = 1 + (generator.random.f64().powi(3) * 2e6) as usize;
        generator.generate_log(
            &home,
            session,
            if index == 0 { 1 } else { text_bytes },
            LogGenerator::add_turn,
        );
        // One record in twenty stays stale, so that its title comes through the log index.
        if index % 20 != 0 {
            home.update_cache_record_seq(&id);
        }
    }
    let stored_bytes: u64 = home
        .run_command("dsh-ls-sessions")
        .expect_records()
        .iter()
        .map(|record| record["bytes"].as_u64().unwrap())
        .sum();
    print_heading(&format!("3000 sessions, {} MB on disk", stored_bytes / 1_000_000));
    let timer = CommandTimer { home: &home, log_path: &home.path, round_count: 11 };
    let read_headers_command = "find home -name '*.zstd' | xargs head -qc 4096";
    timer.bench_read("dsh-ls-sessions", read_headers_command, Some(2.0));
    timer.bench_read("dsh-gc --stats", read_headers_command, Some(2.0));
    timer.bench_read("dsh-turns want", read_headers_command, Some(2.0));
    for _ in 0..300 {
        let hash = format!("{:032x}{:032x}", generator.random.u128(..), generator.random.u128(..));
        home.write_file(
            home.path.join("attachments/v1/objects").join(&hash[..2]).join(&hash),
            "png",
        );
    }
    print_heading("The same, with 300 attachments");
    timer.bench_read("dsh-ls-sessions", read_headers_command, Some(2.0));
    timer.bench_read("dsh-gc --stats", read_headers_command, Some(2.0));
    let timer = CommandTimer { round_count: 3, ..timer };
    let decompress_all_command = "find home -name '*.zstd' | xargs zstd -qdc --no-asyncio";
    timer.bench_read("rm -r user-cache; dsh-ls-sessions", decompress_all_command, Some(1.0));
    timer.bench_read("dsh-gc --prune 0s --dry-run", decompress_all_command, Some(1.0));
    timer.bench_read("dsh-trace --all", decompress_all_command, Some(0.5));
    timer.bench_read("dsh-fsck --all || test $? = 1", decompress_all_command, None);
    for pattern in ["needle", "-i needle", "'need+le[0-9]'"] {
        timer.bench_read(
            &format!("dsh-grep {pattern} --all || test $? = 1"),
            decompress_all_command,
            Some(0.6),
        );
    }
    timer.bench_read(
        "echo sk-0123456789abcdef | dsh-erase --secrets - --yes 2>&1",
        decompress_all_command,
        Some(1.0),
    );
}

/// Times unusual logs, which have no target ratio but must not be slow.
fn bench_edge_cases(seed: u64) {
    type SessionExtender = fn(&mut LogGenerator, Session) -> Session;
    let bench_case = |title,
                      mut generator: LogGenerator,
                      version,
                      text_bytes,
                      extend_session: SessionExtender,
                      run_extra_benchmarks: &dyn Fn(&CommandTimer)| {
        let home = Home::new();
        let log = generator.generate_log(
            &home,
            Session::new("big").set_version(version),
            text_bytes,
            extend_session,
        );
        let timer = CommandTimer { home: &home, log_path: &log, round_count: 5 };
        print_heading(title);
        for command in ["cat-log", "find-catalog", "trace", "turns", "fsck"] {
            timer.bench_read(&format!("dsh-{command} big"), DECOMPRESS, None);
        }
        timer.save_snapshot();
        run_extra_benchmarks(&timer);
    };
    let create_code_generator = || LogGenerator::from_source_code(seed);
    bench_case(
        "100 MB in format v0",
        create_code_generator(),
        0,
        100 * MB,
        LogGenerator::add_packed_turn,
        &|_| (),
    );
    bench_case(
        "100 MB of Chinese",
        LogGenerator::from_chinese_words(seed),
        4,
        100 * MB,
        LogGenerator::add_turn,
        &|timer| {
            timer.bench_read("dsh-cat-log big --text", DECOMPRESS, None);
            print_heading("The same, uncompressed");
            timer.run_script("zstd -qd $LOG -o session.v4.jsonl");
            for command in ["cat-log", "find-catalog", "turns", "fsck"] {
                timer.bench_read(&format!("dsh-{command} ./session.v4.jsonl"), DECOMPRESS, None);
            }
        },
    );
    let add_long_line: SessionExtender = |generator, session| {
        let output: String = (0..5000).map(|_| generator.generate_text(10_000)).collect();
        session.add_tool_turn("prompt", &[&output], "answer")
    };
    bench_case("Lines of 50 MB", create_code_generator(), 4, 100 * MB, add_long_line, &|timer| {
        timer.bench_edit("dsh-tombstone big -t 1", DECOMPRESS, None);
    });
    let add_tombstone_and_row: SessionExtender = |generator, session| {
        let child_id = format!("child-{}", session.turn);
        let start = session.surface.len();
        let session = session
            .add_text_turn(&generator.generate_text(300), &generator.generate_text(1500))
            .add_catalog_row(&child_id);
        let (start, end) = (start.max(1), session.surface.len());
        session
            .add_foreign_tombstone(start..end)
            .add_text_turn(&generator.generate_text(300), &generator.generate_text(1500))
    };
    bench_case(
        "5000 tombstones and 5000 catalog rows",
        create_code_generator(),
        4,
        100 * MB,
        add_tombstone_and_row,
        &|timer| {
            timer.bench_read("dsh-trace big --full", DECOMPRESS, None);
            timer.bench_edit("dsh-tombstone big --from 1", DECOMPRESS, None);
            timer.bench_edit("dsh-turns big | dsh-tombstone --stdin", DECOMPRESS, None);
            timer.bench_edit("dsh-restore big -t 1-", DECOMPRESS_AND_COPY, None);
            timer.bench_edit("dsh-retire big --absent", DECOMPRESS_AND_COPY, None);
            timer.bench_edit("dsh-rm-subagent big --all-children", DECOMPRESS_AND_COPY, None);
        },
    );
}
