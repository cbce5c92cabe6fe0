//! DSH loads every state that a killed process, an injected fault or a race can produce.

use std::{collections::HashSet, fs, sync::Mutex, thread};

use crate::{
    dsh::{self, HostSession},
    support::{Home, crash_injection, fault_injection, operation_model},
};

#[test]
#[ignore = "runs the real DSH"]
fn dsh_loads_every_state_after_sigkill() {
    let mut checked_states = HashSet::new();
    let killed_count =
        crash_injection::run_crash_rounds(crash_injection::get_round_count(48), |home| {
            // DSH takes seconds to start, so each distinct state is checked only once.
            let logs =
                Home { path: home.path.join("sessions"), ..Home::new() }.read_files().into_keys();
            let names = logs.map(|path| {
                (
                    path.parent().unwrap().file_name().unwrap().to_owned(),
                    path.extension().unwrap().to_owned(),
                )
            });
            let types = home.run_command("dsh-cat-log family").get_field_values("type").to_string();
            if checked_states.insert((
                names.collect::<Vec<_>>(),
                types,
                fs::read(home.get_cache_record_path("family")).unwrap(),
            )) {
                let load_results = dsh::read_load_results(home, &[]);
                assert!(
                    load_results.values().all(|result| result["ok"] == true),
                    "{load_results:#?}"
                );
                assert!(load_results.keys().eq(&home.list_session_ids()));
            }
        });
    println!(
        "{killed_count} editors were killed mid-edit and left {} distinct states",
        checked_states.len()
    );
    assert!(killed_count > 0);
}

#[test]
#[ignore = "runs the real DSH"]
fn dsh_loads_sessions_after_fault_at_any_step() {
    let checked_states = Mutex::new(HashSet::new());
    let check_state = |home: &Home| {
        // Omits what varies between runs: the home path in headers, and temporary file names.
        let files =
            Home { path: home.path.join("sessions"), ..Home::new() }.read_files().into_iter();
        let fingerprint = files.map(|(path, bytes)| {
            let directory = path.strip_prefix(&home.path).unwrap().parent().unwrap();
            let is_moved = zstd::decode_all(&bytes[..])
                .is_ok_and(|text| !String::from_utf8_lossy(&text).contains(r#""cwd":"/","#));
            let name = directory.file_name().unwrap().to_owned();
            (
                name,
                directory.iter().count(),
                path.extension().map(ToOwned::to_owned),
                is_moved,
                count_frames(&bytes),
            )
        });
        let mut fingerprint: Vec<_> = fingerprint.collect();
        fingerprint.sort();
        let cache_records_exist = ["family", "a", "b", "grandchild", "guest", "helper"]
            .map(|id| home.get_cache_record_path(id).exists());
        if checked_states.lock().unwrap().insert((fingerprint, cache_records_exist)) {
            let load_results = dsh::read_load_results(home, &[]);
            assert!(load_results.values().all(|result| result["ok"] == true), "{load_results:#?}");
        }
    };
    thread::scope(|scope| {
        for jobs in fault_injection::SESSION_SCENARIOS.chunks(3) {
            scope.spawn(|| {
                jobs.iter()
                    .for_each(|job| fault_injection::inject_fault_at_each_step(job, check_state))
            });
        }
    });
    let state_count = checked_states.into_inner().unwrap().len();
    println!("faults at every step left {state_count} distinct states");
    assert!(state_count > fault_injection::SESSION_SCENARIOS.len());
}

fn count_frames(file: &[u8]) -> usize {
    memchr::memmem::find_iter(file, &plumbing::parts::frames::MAGIC).count()
}

#[test]
#[ignore = "runs the real DSH"]
fn concurrent_edits_and_dsh_turns_are_both_preserved() {
    const RESUME_COUNT: usize = 4;
    let home = dsh::create_recorded_home();
    let mut iteration_count = 0;
    thread::scope(|scope| {
        let host_thread = scope.spawn(|| {
            let sessions = (0..40)
                .filter_map(|_| HostSession::try_open_session(&home, "plain"))
                .take(RESUME_COUNT);
            sessions
                .map(|mut session| session.send_prompt("racing"))
                .filter(|reply| reply["finish"] == "completed")
                .count()
        });
        while !host_thread.is_finished() {
            for edit in ["tombstone plain -t 2-3", "restore plain -t 2-3"] {
                home.run_command(&format!("dsh-{edit} --wait")).expect_record();
            }
            iteration_count += 1;
            thread::sleep(std::time::Duration::from_millis(30));
        }
        assert_eq!(host_thread.join().unwrap(), RESUME_COUNT);
    });
    assert_eq!(
        home.run_command("dsh-turns plain --grep racing").expect_records().len(),
        RESUME_COUNT
    );
    assert_eq!(
        home.run_command("dsh-cat-log plain --type dsh-plumbing/restored").expect_records().len(),
        1 + 2 * iteration_count
    );
    dsh::assert_sessions_load(&home);
}

#[test]
#[ignore = "runs the real DSH"]
fn dsh_sees_initial_home_after_undo_of_concurrent_commands() {
    let home = dsh::create_recorded_home();
    let cwd = home.run_command("dsh-ls-sessions").expect_records()[0]["cwd"].clone();
    home.write_registry(cwd.as_str().unwrap(), &["plain", "family", "compacted", "pruned"]);
    let read_dsh_state = || {
        let mut load_results = dsh::assert_sessions_load(&home);
        load_results.values_mut().for_each(|result| result["ms"] = 0.into());
        load_results
    };
    let initial_state = read_dsh_state();
    assert!(operation_model::run_and_undo_commands(&home, 2027, 40) > 10);
    assert_eq!(read_dsh_state(), initial_state);
}
