//! DSH offers the skill to the agent, and the skill's command works in the agent's shell.

use crate::dsh::{self, HostSession};

#[test]
#[ignore = "runs the real DSH"]
fn skill_lets_agent_read_compacted_turn() {
    let home = dsh::create_recorded_home();
    home.run_command("dsh-setup skill").assert_success();
    assert_eq!(home.read_turn_states("compacted")[1], "compacted");
    let request = dsh::read_next_request(&home, "compacted");
    assert!(request.contains("Read back earlier turns") && !request.contains("PROMPT turn-2"));

    let skill_call = r#"skill {"name": "dsh-plumbing"}"#;
    let bash_call = dsh::format_bash_call("dsh-cat-log @ --turn 2 --text");
    let mut session = HostSession::open_session(&home, "compacted");
    session.send_prompt(&format!("what did we say?\n!tool {skill_call}\n!tool {bash_call}"));
    let request = session.send_prompt("/context").to_string();
    assert!(request.contains("dsh-cat-log '@' --turn 38 --text"), "the skill was not loaded");
    assert!(request.contains("=== turn 2 ===") && request.contains("ANSWER PROMPT turn-2"));
}
