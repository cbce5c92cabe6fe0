//! The client side of the host channel, tested against a mock host that implements dsh-log(5).

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixListener,
    sync::mpsc::{self, Receiver},
    thread,
};

use serde_json::{Value, json};

use crate::support::{Home, encode_frame};

fn bind_host_socket(home: &Home) -> UnixListener {
    let socket_path = home.temp_directory.path().join("host.sock");
    home.write_file("dsh-plumbing/hosts/fake.json", json!({"socket": socket_path}).to_string());
    UnixListener::bind(socket_path).unwrap()
}

/// Starts a mock host that locks session `family`. Returns a receiver of its write requests.
fn spawn_mock_host(home: &Home, is_turn_running: bool) -> Receiver<Value> {
    let listener = bind_host_socket(home);
    let log_path = home.find_log_path("family");
    let lock = home.lock_session("family");
    let (sender, requests) = mpsc::channel();
    thread::spawn(move || {
        let _lock = lock;
        for connection in listener.incoming().map(Result::unwrap) {
            for line in BufReader::new(&connection).lines() {
                let request: Value = serde_json::from_str(&line.unwrap()).unwrap();
                match request["op"].as_str().unwrap() {
                    "prove" => assert!(log_path.with_file_name("proof").exists()),
                    "replace" => fs::rename(
                        log_path.with_file_name(request["file"].as_str().unwrap()),
                        &log_path,
                    )
                    .unwrap(),
                    "append" => {
                        let events = request["events"].as_array().unwrap().iter();
                        let text: String = events.map(|event| format!("{event}\n")).collect();
                        fs::write(
                            &log_path,
                            [fs::read(&log_path).unwrap(), encode_frame(text.as_bytes())].concat(),
                        )
                        .unwrap();
                    }
                    _ => {}
                }
                if request["events"].is_array() {
                    sender.send(request).unwrap();
                }
                writeln!(
                    &connection,
                    "{}",
                    json!({"challenge": "proof", "running": is_turn_running})
                )
                .unwrap();
            }
        }
    });
    requests
}

#[test]
fn host_receives_append_for_tombstone_and_replace_for_rewrite() {
    let home = Home::with_subagent_tree();
    let requests = spawn_mock_host(&home, false);
    home.run_command("dsh-tombstone family -t 1-3").assert_success();
    assert_eq!(requests.recv().unwrap()["op"], "append");
    let log_length = home.read_log_bytes("family").len();
    home.run_command("dsh-restore family -t 2").assert_success();
    let request = requests.recv().unwrap();
    assert_eq!(json!([request["length"], request["rowsOnly"]]), json!([log_length, false]));
    let stored_events = home.run_command("dsh-cat-log family").expect_records();
    let reported_events =
        ["changed", "events"].map(|key| request[key].as_array().unwrap().clone()).concat();
    assert!(
        reported_events.len() == 4
            && reported_events.iter().all(|event| stored_events.contains(event))
    );
    assert_eq!(
        home.read_turn_states("family"),
        json!(["hidden", "visible", "hidden", "visible", "visible"])
    );
}

#[test]
fn host_edit_allows_only_catalog_rows_while_turn_runs() {
    let home = Home::with_subagent_tree();
    let requests = spawn_mock_host(&home, true);
    home.assert_refused("", "dsh-tombstone family -t 1", 75, "a turn is running");
    home.run_command("dsh-rm-subagent family a").assert_success();
    assert_eq!(requests.recv().unwrap()["rowsOnly"], true);
}

#[test]
fn unresponsive_host_does_not_block_edit_of_unlocked_session() {
    let home = Home::with_subagent_tree();
    let _unresponsive_listener = bind_host_socket(&home);
    home.run_command("dsh-rm-subagent family a").assert_success();
    let _lock = home.lock_session("family");
    home.assert_refused("", "dsh-tombstone family -t 1", 75, "busy");
}
