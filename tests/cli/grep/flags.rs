//! The ripgrep flags and the session filters of dsh-grep.

use serde_json::json;

use crate::support::{Home, Session};

#[test]
fn grep_supports_words_only_matching_context_and_color() {
    let answer = "one\ntwo\ncat cat\nthree\nconcat\nfour\nfive\nsix\ncat";
    let home = Home::from_sessions(&[Session::new("s").add_text_turn("prompt", answer)]);
    let read_field =
        |flags: &str, key| home.run_command(&format!("dsh-grep {flags} s")).get_field_values(key);
    assert_eq!(read_field("-w cat", "line"), json!(["cat cat", "cat"]));
    assert_eq!(read_field("-o [a-z]*cat", "match"), json!(["cat", "cat", "concat", "cat"]));
    assert_eq!(read_field("-C1 cat", "before"), json!([["two"], [], ["six"]]));
    assert_eq!(read_field("-A2 cat", "after"), json!([["three"], ["four", "five"], []]));
    let text = home.run_command("dsh-grep -w -B1 cat s --text").expect_text();
    assert!(
        text.ends_with(
            "1-assistant- two\n1:assistant: cat cat\n--\n1-assistant- six\n1:assistant: cat\n"
        ),
        "{text}"
    );
    assert!(
        home.run_command("dsh-grep six s --color always").expect_text().contains("\x1b[1;31msix")
    );
    home.assert_refused("", "dsh-grep six s --color blue", 2, "auto, always or never");
}

#[test]
fn grep_selects_by_directory_age_and_trash_and_reports_inherited_matches_once() {
    let mut origin = Session::new("origin");
    origin.header["cwd"] = json!("/srv/shop/api");
    let origin = origin.add_text_turn("prompt", "needle");
    let home = Home::from_sessions(&[
        origin.build_fork("fork").add_text_turn("prompt", "needle"),
        origin,
        Session::new("deleted").add_text_turn("prompt", "needle"),
    ]);
    home.run_command("dsh-rm-session deleted").assert_success();
    let list_sessions = |flags: &str| {
        let records = home.run_command(&format!("dsh-grep needle {flags}")).parse_stdout_records();
        crate::support::get_field_values(&records, "session")
    };
    assert_eq!(
        list_sessions("--all --cwd-prefix /srv/shop --older-than 1d"),
        json!(["origin", "fork"])
    );
    assert_eq!(list_sessions("fork"), json!(["fork", "fork"]));
    assert_eq!(list_sessions("--all --cwd-prefix /srv/sh"), json!([]));
    assert_eq!(list_sessions("--all --older-than 9000w"), json!([]));
    assert_eq!(list_sessions("--trash"), json!(["deleted"]));
    assert_eq!(home.run_command("dsh-grep needle --trash").expect_record()["trash"], true);
}
