//! The sessions of tests/sample, the home that the README and man page examples run against.

use serde_json::json;

use super::Session;

pub fn build_sessions() -> Vec<Session> {
    const SESSION_ID: &str = "session-3f59c2e1";
    let set_project_cwd = |mut session: Session| {
        session.header["cwd"] = "/srv/shop".into();
        session
    };
    let add_labeled_row = |session: Session, child_id: &str, label: &str| {
        let created_at = session.header["createdAt"].clone();
        let data = json!({"version": 0, "childId": child_id, "childCreatedAt": created_at, "mode": "continuable", "label": label});
        session.add_event("subagent/catalog", data)
    };
    let build_log: String = (0..6000)
        .map(|line_index| format!("warning: unused import in module {}\n", line_index % 97))
        .collect();

    let mut parent = set_project_cwd(Session::new(SESSION_ID))
        .add_tool_turn(
            "Add a checkout page",
            &["src/cart.ts\nsrc/index.ts"],
            "Added src/checkout.ts.",
        )
        .begin_turn("Have it tested and reviewed");
    parent = add_labeled_row(
        add_labeled_row(parent, "c1a0e6d2", "Write the tests"),
        "9d41b7f0",
        "Review the styles",
    )
    .finish_turn_with_answer("Two subagents are on it.")
    .add_tool_turn("Read the whole build log", &[&build_log], "It has 6000 warnings.")
    .add_text_turn("Why does the build fail?", "The log is too long for me to tell.");
    vec![parent, set_project_cwd(Session::build_child("c1a0e6d2", SESSION_ID))]
}
