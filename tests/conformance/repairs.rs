//! DSH resumes each repaired log, completes a turn in it, and loads it again.

use crate::{
    dsh,
    support::{Home, reported_logs},
};

#[test]
#[ignore = "runs the real DSH"]
fn dsh_continues_each_reported_log_after_repair() {
    let (home, cases) = (Home::new(), reported_logs::list_reported_cases());
    reported_logs::store_images(&home);
    cases.iter().for_each(|case| drop(home.store_log(&case.session, &case.log_bytes)));
    home.run_command("dsh-fsck --all --repair --preset standard").assert_success();
    let requests = dsh::run_turn_in_each_session(&home);
    assert_eq!(requests.len(), cases.len());
    for case in cases {
        let (id, request) = (case.session.get_id(), &requests[case.session.get_id()]);
        assert_eq!(request["finish"], "completed", "{id}");
        for text in case.expected_texts {
            assert!(request["context"].to_string().contains(text), "{id}: {text}");
        }
    }
    dsh::assert_sessions_load(&home);
    home.run_command("dsh-fsck --all").assert_success();
}
