//! Compares dsh-fsck with DSH on mutants of `workspace.json` and `schedule.json`, and checks that
//! DSH accepts each repaired mutant. `DSH_TEST_SEED` and `DSH_TEST_MUTANT_COUNT` select others.

use std::{
    env, fs,
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::Home;

const INSTANT: &str = "2099-01-01T00:00:00.000Z";

fn build_workspace_file() -> Value {
    let build_workspace = |path, ids: &[&str]| json!({"path": path, "title": "t", "sessionIds": ids, "createdAt": INSTANT, "updatedAt": INSTANT});
    let global = json!({
        "initialized": true, "defaultWorkspaceId": "w1", "workspaceIds": ["w1", "w2"],
        "archivedSessionIds": ["a"], "pinnedSessionIds": ["b"],
        "pendingMutation": {"operation": "delete", "workspaceId": "w3"},
    });
    let workspaces = json!({
        "w1": build_workspace("/", &["plain", "a"]),
        "w2": build_workspace("/missing", &["b"]),
        "w3": build_workspace("/deleted", &["c"]),
    });
    json!({"unit": {"name": "workspace", "version": 2}, "global": global, "tables": {"workspaces": workspaces}})
}

fn build_schedule_file() -> Value {
    let timings = json!({
        "at": {}, "after": {"afterSeconds": 5}, "every": {"everySeconds": 60},
        "daily": {"time": "09:00:00.000", "timeZone": "Asia/Shanghai"},
        "weekly": {"time": "23:59:59.999", "timeZone": "UTC", "weekdays": [1, 3, 7]},
        "cron": {"expression": "*/15 9-17 1,15,20 * 1-5/2", "timeZone": "Europe/Paris"},
    });
    let mut tasks = json!({});
    for (kind, timing) in timings.as_object().unwrap() {
        let mut record = json!({"id": kind, "kind": kind, "title": "title", "prompt": "prompt", "scheduledAt": INSTANT});
        record.as_object_mut().unwrap().extend(timing.as_object().unwrap().clone());
        tasks[kind] = json!({"sessionId": "plain", "record": record, "status": "inactive"});
    }
    let build_receipt =
        |id| json!({"scheduledAt": INSTANT, "deliveredAt": INSTANT, "messageId": id});
    let mut records = json!([build_receipt("m1"), build_receipt("m2")]);
    records[0]["prompt"] = json!("prompt");
    tasks["every"]["lastDelivery"] = build_receipt("m2");
    tasks["every"]["deliveryHistory"] = json!({"records": records, "earlierRecordsUnavailable": false, "earlierRecordsPruned": true});
    json!({"unit": {"name": "schedule", "version": 1}, "global": null, "tables": {"tasks": tasks}})
}

fn collect_pointers(value: &Value, pointer: String, pointers: &mut Vec<String>) {
    for (key, member) in value.as_object().into_iter().flatten() {
        collect_pointers(member, format!("{pointer}/{key}"), pointers);
    }
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        collect_pointers(item, format!("{pointer}/{index}"), pointers);
    }
    pointers.push(pointer);
}

fn mutate_text(text: &str, rng: &mut Rng) -> String {
    let (mut text, offset) = (text.to_owned(), rng.usize(..=text.len()));
    let character = char::from(*rng.choice(b"0123456789 ,-*/:\"{}]aZ").unwrap()).to_string();
    let end = text.len().min(offset + 1);
    match rng.u8(..5) {
        0 => text.truncate(offset),
        1 => text.insert_str(offset, &character),
        2 => text.replace_range(offset..end, ""),
        _ => text.replace_range(offset..end, &character),
    }
    text
}

/// Returns a description of the mutation, and the mutated file.
fn mutate_file(original: &Value, rng: &mut Rng) -> (String, String) {
    let (mut file, mut pointers) = (original.clone(), Vec::new());
    collect_pointers(original, String::new(), &mut pointers);
    let [pointer, other_pointer] = [(); 2].map(|()| rng.choice(&pointers).unwrap());
    let value = file.pointer_mut(pointer).unwrap();
    let constants = json!([
        null,
        true,
        false,
        0,
        1,
        -1,
        1.5,
        59,
        1e15,
        "",
        " ",
        "x".repeat(121),
        [],
        {},
        [1],
        ["x"]
    ]);
    match (rng.u8(..10), &mut *value) {
        (0, _) => return ("syntax".into(), mutate_text(&original.to_string(), rng)),
        (1..=5, Value::String(text)) => *text = mutate_text(text, rng),
        (1..=3, Value::Object(members)) if !members.is_empty() => {
            let key = rng.choice(members.keys().cloned().collect::<Vec<_>>()).unwrap();
            members.shift_remove(&key);
        }
        (4..=5, Value::Object(members)) if !members.is_empty() => {
            let copy = members.values().next().unwrap().clone();
            members.insert("extra".into(), copy);
        }
        (1..=2, Value::Array(items)) => items.push(items[0].clone()),
        (3, Value::Array(items)) => items.reverse(),
        (4, Value::Array(items)) => _ = items.pop(),
        (6..=7, _) => *value = original.pointer(other_pointer).unwrap().clone(),
        _ => *value = rng.choice(constants.as_array().unwrap()).unwrap().clone(),
    }
    (format!("{pointer} = {:.200}", value.to_string()), file.to_string())
}

/// Returns DSH's error message for each pair of unit name and content, from one DSH process.
fn read_host_verdicts(files: &[(&str, String)]) -> Vec<Option<String>> {
    let (home, host_directory) =
        (Home::with_plain_session(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/host"));
    let (input, output) =
        (home.write_file("input.json", json!(files).to_string()), home.path.join("output.json"));
    let row = json!({"id": "registry-judge", "name": format!("{host_directory}/registry-judge.mjs"), "config": {"input": input, "output": output}});
    let patch = home.write_file("judge.yml", json!([{"insert": [row]}]).to_string());
    let mut command = home.build_program_command(format!("{host_directory}/dsh-host"));
    command.arg("--patch").arg(patch).arg("talk").arg(&home.path).arg("plain");
    let mut host = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let deadline = Instant::now() + Duration::from_secs(600);
    while !output.exists() && host.try_wait().unwrap().is_none() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(50));
    }
    host.wait().unwrap();
    let text = fs::read_to_string(output).expect("DSH writes its verdicts");
    serde_json::from_str(&text).expect(&text)
}

#[test]
#[ignore = "runs the real DSH"]
fn fsck_agrees_with_dsh_on_registry_mutants_and_repairs_them() {
    let read_setting = |name, default| env::var(name).map_or(default, |text| text.parse().unwrap());
    let mutant_count = read_setting("DSH_TEST_MUTANT_COUNT", 300) as usize;
    let mut rng = Rng::with_seed(read_setting("DSH_TEST_SEED", 1));
    let originals = [("workspace", build_workspace_file()), ("schedule", build_schedule_file())];
    let (mut files, mut mutants) = (Vec::new(), Vec::new());
    for (unit_name, original) in originals.iter().cycle().take(mutant_count) {
        let (home, (description, content)) = (Home::new(), mutate_file(original, &mut rng));
        let path = home.write_file(format!("storages/{unit_name}.json"), &content);
        let records = home.run_command("dsh-fsck --all").parse_stdout_records();
        // The pinned DSH predates version 2 of the schedule file.
        let is_accepted = records
            .iter()
            .all(|record| record["ok"] == true && record["findings"][0]["minVersion"].is_null());
        let is_rejected = records.iter().any(|record| record["ok"] == false);
        mutants.push((
            format!("{unit_name}: {description}"),
            is_accepted,
            is_rejected,
            files.len(),
        ));
        files.push((*unit_name, content));
        if is_rejected {
            home.run_command("dsh-fsck --all --repair --force").assert_success();
            home.run_command("dsh-fsck --all").assert_success();
            files.push((*unit_name, fs::read_to_string(path).unwrap()));
        }
    }
    let verdicts = read_host_verdicts(&files);
    let (mut disagreements, mut failed_repairs, mut rejected_count) = (Vec::new(), Vec::new(), 0);
    for (description, is_accepted, is_repaired, index) in mutants {
        rejected_count += usize::from(verdicts[index].is_some());
        if is_accepted != verdicts[index].is_none() {
            disagreements.push(format!("{description}: DSH says {:?}", verdicts[index]));
        }
        if is_repaired && let Some(error) = &verdicts[index + 1] {
            failed_repairs.push(format!("{description}: {error}"));
        }
    }
    println!(
        "{mutant_count} mutants, {rejected_count} rejected by DSH; disagreements: {disagreements:#?}"
    );
    assert!((mutant_count / 4..mutant_count * 9 / 10).contains(&rejected_count), "{verdicts:#?}");
    assert!(disagreements.len() * 100 <= mutant_count);
    assert_eq!(failed_repairs, [""; 0]);
}
