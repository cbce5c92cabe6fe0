//! Times each job at a base size and at ten times that size, scaling one dimension at a time.

use serde_json::{Map, json};

use crate::{
    log_generator::LogGenerator,
    support::{Home, Session},
    timer::CommandTimer,
};

const MAX_GROWTH_RATIO: f64 = 12.0;
const MAX_MEMORY_MB: f64 = 128.0;

/// An untimed setup script, and the script to time.
type Job = (&'static str, &'static str);

pub fn bench_scaling(_seed: u64) {
    let hide_command = "dsh-turns big | awk 'NR % 2' | dsh-tombstone --stdin";
    compare_sizes(
        "turns",
        2000,
        &build_home_with_turns,
        &[
            ("", "dsh-turns big"),
            ("", "dsh-steps big"),
            ("", "dsh-fsck big"),
            ("", "dsh-grep prompt big"),
            ("", "dsh-cat-log big --markdown"),
            ("", "dsh-turns big | dsh-cat-log --stdin"),
            ("", "dsh-tombstone big -t 1- --work"),
            ("", hide_command),
            (hide_command, "dsh-trace big --full"),
            (hide_command, "dsh-turns big | dsh-restore --stdin"),
            (hide_command, "dsh-erase big --hidden --yes"),
            ("dsh-tombstone big -t 1-", "dsh-turns big | awk 'NR % 2' | dsh-restore --stdin"),
        ],
    );

    let delete_command = "dsh-rm-subagent big --all-children";
    compare_sizes(
        "grandchildren",
        300,
        &build_home_with_grandchildren,
        &[
            ("", "dsh-find-catalog big -r"),
            ("", "dsh-find-catalog child | dsh-rm-subagent big --stdin"),
            ("", delete_command),
            (delete_command, "dsh-ls-sessions --trash"),
            (delete_command, "dsh-restore big --child child"),
            ("", "dsh-rm-session big"),
            ("", "dsh-mv-session big ."),
        ],
    );

    let delete_command = "dsh-find-catalog --all | dsh-rm-subagent --stdin >receipts";
    compare_sizes(
        "parents",
        200,
        &build_home_with_parents,
        &[
            ("", "dsh-ls-sessions"),
            ("", "dsh-fsck --all"),
            ("", delete_command),
            (delete_command, "dsh-restore --stdin <receipts"),
            (delete_command, "dsh-gc --prune 0s"),
            ("", "dsh-retire --pending"),
            ("", "dsh-ls-sessions | dsh-rm-session --stdin"),
            ("", "dsh-gc --all"),
            ("", "echo 'the report' | dsh-erase --secrets - --yes 2>&1"),
        ],
    );
}

/// Times the jobs whose input is an entire home or a gigabyte of text.
pub fn bench_bulk_jobs(seed: u64) {
    let build_home_with_secret = |megabytes| {
        let (home, mut generator) = (Home::new(), LogGenerator::from_source_code(seed));
        generator.generate_log(
            &home,
            Session::new("big"),
            megabytes * 1_000_000,
            |generator, session| {
                generator.add_turn(session).add_text_turn("use sk-0123456789abcdef", "answer")
            },
        );
        home
    };
    let erase_job = ("", "echo sk-0123456789abcdef | dsh-erase --secrets - --yes 2>&1");
    compare_sizes(
        "MB with a secret in every second turn",
        100,
        &build_home_with_secret,
        &[erase_job],
    );
    let build_home_with_sessions = |count| {
        Home::from_sessions(&Vec::from_iter(
            (0..count).map(|index| Session::build_plain(&format!("s{index}"))),
        ))
    };
    compare_sizes(
        "sessions",
        1000,
        &build_home_with_sessions,
        &[("", "dsh-mv-session --from / .")],
    );
}

fn compare_sizes(
    dimension: &str,
    base_size: usize,
    build_home: &dyn Fn(usize) -> Home,
    jobs: &[Job],
) {
    println!(
        "\n{base_size} {dimension}, and ten times as many\n      ms    10x ms  ratio        MB  command"
    );
    let homes = [build_home(base_size), build_home(10 * base_size)];
    let timers =
        homes.each_ref().map(|home| CommandTimer { home, log_path: &home.path, round_count: 2 });
    timers.iter().for_each(CommandTimer::save_snapshot);
    for (setup_script, script) in jobs {
        let [(small_ms, _), (large_ms, memory_mb)] = timers.each_ref().map(|timer| {
            timer.measure_script(script, || {
                timer.restore_snapshot();
                timer.run_script(setup_script);
            })
        });
        let growth_ratio = large_ms / small_ms;
        let target_status = if growth_ratio > MAX_GROWTH_RATIO || memory_mb > MAX_MEMORY_MB {
            "MISSED"
        } else {
            ""
        };
        println!(
            "{small_ms:8.1} {large_ms:9.1} {growth_ratio:6.1} {target_status:<6}{memory_mb:3.0}  {script}"
        );
    }
}

fn build_home_with_turns(count: usize) -> Home {
    let output = "a line of output\n".repeat(20);
    let add_turn = |session: Session, _| session.add_tool_turn("prompt", &[&output], "answer");
    Home::from_sessions(&[(0..count).fold(Session::new("big"), add_turn)])
}

fn build_home_with_grandchildren(count: usize) -> Home {
    let mut sessions: Vec<_> =
        (0..count).map(|index| Session::build_child(&format!("g{index}"), "child")).collect();
    sessions.push(
        sessions.iter().fold(Session::build_child("child", "big"), |child, grandchild| {
            child.add_catalog_row(grandchild.get_id())
        }),
    );
    sessions.push(Session::build_plain("big").add_catalog_row("child"));
    Home::from_sessions(&sessions)
}

/// Builds `count` parents, each with one child whose catalog row is queued for retirement.
fn build_home_with_parents(count: usize) -> Home {
    let home = Home::new();
    let mut queue = Map::new();
    for index in 0..count {
        let [parent, child] = ["p", "c"].map(|prefix| format!("{prefix}{index:05}"));
        for session in [
            Session::build_plain(&parent).add_catalog_row(&child),
            Session::build_child(&child, &parent),
        ] {
            home.store_log(&session, &session.encode_log());
            home.write_cache_record(session.get_id());
        }
        queue.insert(parent, json!([child]));
    }
    home.write_file("plugin-subagent-delete-pending.json", json!(queue).to_string());
    home
}
