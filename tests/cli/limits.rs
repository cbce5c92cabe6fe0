//! Input that exceeds a limit is rejected. On Linux the commands run in a 1 GiB address space.

use std::io::Write;

use serde_json::json;

use crate::support::{CommandResult, Home, Session, encode_frame};

#[track_caller]
fn assert_limit_error(appended_bytes: &[u8], expected_message: &str) {
    let (home, session) = (Home::new(), Session::build_plain("s"));
    home.store_log(&session, &[&session.encode_log()[..], appended_bytes].concat());
    let run_with_memory_limit = |command_line: &str| match cfg!(target_os = "linux") {
        true => CommandResult::from_command(
            home.build_program_command("prlimit")
                .arg("--as=1073741824")
                .args(command_line.split(' ')),
            b"",
        ),
        false => home.run_command(command_line),
    };
    let report = run_with_memory_limit("dsh-fsck s").assert_failure(1, "").get_stdout_text();
    assert!(report.contains(expected_message), "{report}");
    run_with_memory_limit("dsh-tombstone s -t 1").assert_failure(1, expected_message);
}

/// Returns frames that decompress to 1 GiB of repeated `pattern`, about `frame_bytes` per frame.
fn build_gigabyte_frames(pattern: &[u8], frame_bytes: usize) -> Vec<u8> {
    encode_frame(&pattern.repeat(frame_bytes / pattern.len())).repeat((1 << 30) / frame_bytes)
}

#[test]
fn reader_rejects_line_over_length_limit() {
    assert_limit_error(&build_gigabyte_frames(b"a", 64 << 20), "length limit of 128 MiB");
    assert_limit_error(&build_gigabyte_frames(b"a", 1 << 20), "length limit of 128 MiB");
}

#[test]
fn reader_rejects_decompression_bomb_of_lines() {
    assert_limit_error(&build_gigabyte_frames(b"\n", 4 << 20), "bad or repeated lines");
    assert_limit_error(
        &build_gigabyte_frames(
            b"{\"type\":\"plan/mode\",\"seq\":1,\"time\":1,\"data\":{}}\n",
            1 << 20,
        ),
        "bad or repeated lines",
    );
    assert_limit_error(
        &build_gigabyte_frames(&[&[b' '; (1 << 20) - 1][..], b"\n"].concat(), 1 << 20),
        "the decompressed log exceeds the limit",
    );
    Home::new()
        .run_with_stdin(build_gigabyte_frames(b"\n", 4 << 20), "dsh-turns")
        .assert_failure(1, "blank lines");
}

#[test]
fn reader_rejects_json_over_nesting_limit() {
    assert_limit_error(
        &encode_frame(format!("{}\n", "[".repeat(100_000)).as_bytes()),
        "nesting limit of 1000",
    );
    let nested_json = format!("{}{}", "[".repeat(990), "]".repeat(990));
    let text = Session::build_plain("s").format_log().replacen(
        r#"{"type":"text","text":"output-2"}"#,
        &format!(r#"{{"type":"x","deep":{nested_json}}}"#),
        1,
    );
    Home::new().run_with_stdin(text, "dsh-tombstone -t 2 | dsh-fsck").assert_success();
}

#[test]
fn reader_rejects_line_over_value_count_limit() {
    assert_limit_error(
        &encode_frame(format!("[{}[]]\n", "[],".repeat(16_000_000)).as_bytes()),
        "16000000 values",
    );
}

#[test]
fn reader_rejects_frame_over_window_size_limit() {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.window_log(28).unwrap();
    encoder.write_all(b"{}\n").unwrap();
    assert_limit_error(&encoder.finish().unwrap(), "limit of 128 MiB");
}

#[test]
fn reader_rejects_source_range_beyond_event_seq() {
    let surface_op = json!({"op": "replace", "startSeq": 5, "endSeq": 5});
    let event = json!({"type": "user/message", "seq": Session::build_plain("s").next_seq, "time": 1, "data": {}, "sourceEventSeqs": [[0, 9_007_199_254_740_991_u64]], "surfaceOp": surface_op});
    assert_limit_error(&encode_frame(format!("{event}\n").as_bytes()), "not below its own seq");
}
