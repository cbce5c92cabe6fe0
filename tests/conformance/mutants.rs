//! Compares dsh-fsck with DSH on recorded logs that have one mutated field.
//!
//! `DSH_TEST_SEED` selects other mutants, and `DSH_TEST_MUTANT_COUNT` how many.
//! `DSH_TEST_OLD_HOME` is a home of old logs to mutate.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    dsh,
    support::{Home, Session, encode_frame},
};

/// Limited because DSH lists the whole project for each session that it opens.
const MUTANTS_PER_HOME: usize = 150;

/// Appends the JSON pointers in `value`, except inside `parameters` and after 3 items of an array.
fn collect_field_pointers(value: &Value, pointer: String, pointers: &mut Vec<String>) {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(members) => {
            members.iter().map(|(key, member)| (key.replace('/', "~1"), member)).collect()
        }
        Value::Array(items) => items
            .iter()
            .take(3)
            .enumerate()
            .map(|(index, item)| (index.to_string(), item))
            .collect(),
        _ => Vec::new(),
    };
    for (key, value) in children {
        pointers.push(format!("{pointer}/{key}"));
        if key != "parameters" {
            collect_field_pointers(value, format!("{pointer}/{key}"), pointers);
        }
    }
}

fn mutate_event(event: &mut Value, rng: &mut fastrand::Rng) -> String {
    let mut pointers = Vec::new();
    collect_field_pointers(event, String::new(), &mut pointers);
    let pointer = rng.choice(pointers).unwrap();
    if let Some(object) =
        event.pointer_mut(&pointer).and_then(Value::as_object_mut).filter(|_| rng.bool())
    {
        let key = rng.choice(["extra", "summary", "origin", "id", "turn", "form"]).unwrap();
        object.insert(key.into(), "x".into());
        return format!("{pointer}/{key} added");
    }
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    let old_value = event.pointer(&pointer).unwrap().clone();
    let similar_value = match &old_value {
        Value::Number(number) => json!(number.as_i64().unwrap_or(0) + [-1, 1][rng.usize(..2)]),
        Value::String(text) => json!(format!("{text}x")),
        Value::Bool(flag) => json!(!flag),
        Value::Array(items) => json!([items.clone(), items.clone()].concat()),
        other => json!([other]),
    };
    let choices = [
        similar_value.clone(),
        similar_value,
        json!(null),
        json!(""),
        json!("x"),
        json!(0),
        json!(-1),
        json!(1.5),
        json!(true),
        json!([]),
        json!({}),
    ];
    let new_value = choices.get(rng.usize(..choices.len() + 3));
    match (new_value, event.pointer_mut(parent).unwrap()) {
        (None, Value::Object(members)) => drop(members.shift_remove(&key.replace("~1", "/"))),
        (None, items) => drop(items.as_array_mut().unwrap().remove(key.parse().unwrap())),
        (Some(new_value), _) => *event.pointer_mut(&pointer).unwrap() = new_value.clone(),
    }
    format!("{pointer} = {:.40}", new_value.map_or("(removed)".into(), Value::to_string))
}

#[test]
#[ignore = "runs the real DSH"]
fn fsck_matches_dsh_on_mutated_logs() {
    let recorded_home = dsh::create_recorded_home();
    for edit in ["tombstone plain -t 2-3", "restore plain -t 2"] {
        recorded_home.run_command(&format!("dsh-{edit}")).assert_success();
    }
    let types = recorded_home.run_command("dsh-cat-log --all").get_field_values("type").to_string();
    for rare_type in [
        "compaction/summary",
        "compaction/prune",
        "llm/retry",
        "subagent/catalog",
        "session/end-seed",
    ] {
        assert!(types.contains(rare_type), "no {rare_type} was recorded");
    }
    let recovery_rate = compare_on_mutants(&recorded_home, 2400);
    assert!(recovery_rate >= 0.9, "repairs recover only {recovery_rate} of the rejected logs");
}

#[test]
#[ignore = "runs the real DSH"]
fn fsck_matches_dsh_migrations_on_mutated_legacy_logs() {
    let build_legacy_session = |version| {
        let session = Session::new(&format!("v{version}")).set_version(version).add_plain_turns();
        let source = json!({"kind": "plugin", "plugin": "other"});
        let marker = json!({"id": "x", "role": "user", "content": [{"type": "text", "text": "x"}], "source": source});
        let second_turn_seqs = if version < 3 { 2..6 } else { 3..7 };
        let session = session.add_event("session/end-seed", json!({}));
        session
            .add_replacement(second_turn_seqs, "user/message", marker)
            .add_text_turn("more", "and more and more")
    };
    let generated_home = Home::from_sessions(&[
        build_legacy_session(0),
        build_legacy_session(1),
        build_legacy_session(2),
        build_legacy_session(3),
    ]);
    match std::env::var_os("DSH_TEST_OLD_HOME") {
        Some(path) => compare_on_mutants(&Home::copy_from(path), 2400),
        // A migration takes DSH several times as long as a load.
        None => compare_on_mutants(&generated_home, 600),
    };
}

type LoadResults = BTreeMap<String, Value>;

fn load_on_two_threads(
    homes: &[Home],
    load_home: impl Fn(&Home) -> LoadResults + Sync,
) -> LoadResults {
    let load_homes = |homes: &[Home]| homes.iter().flat_map(&load_home).collect::<LoadResults>();
    let (first_half, second_half) = homes.split_at(homes.len() / 2);
    std::thread::scope(|scope| {
        let worker = scope.spawn(|| load_homes(first_half));
        load_homes(second_half).into_iter().chain(worker.join().unwrap()).collect()
    })
}

/// Returns the share of the mutants that DSH rejects which it loads after a repair.
fn compare_on_mutants(recorded_home: &Home, mutant_count: usize) -> f64 {
    let mutant_count =
        std::env::var("DSH_TEST_MUTANT_COUNT").map_or(mutant_count, |count| count.parse().unwrap());
    dsh::assert_sessions_load(recorded_home);
    recorded_home.run_command("dsh-fsck --all").assert_success();
    let logs: Vec<_> = recorded_home
        .list_session_ids()
        .iter()
        .map(|id| recorded_home.run_command(&format!("dsh-cat-log {id}")).expect_records())
        .collect();
    // Sample event types uniformly, so that rare types are mutated often.
    let mut positions_by_type = BTreeMap::<&str, Vec<(usize, usize)>>::new();
    for (log_index, events) in logs.iter().enumerate() {
        for (line_index, event) in events.iter().enumerate().skip(1) {
            positions_by_type
                .entry(event["type"].as_str().unwrap())
                .or_default()
                .push((log_index, line_index));
        }
    }

    let seed = std::env::var("DSH_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let homes: Vec<_> = (0..mutant_count.div_ceil(MUTANTS_PER_HOME)).map(|_| Home::new()).collect();
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut mutations = BTreeMap::new();
    for mutant_index in 0..mutant_count {
        let (event_type, positions) = rng.choice(&positions_by_type).unwrap();
        let (log_index, line_index) = *rng.choice(positions).unwrap();
        let id = format!("mutant{mutant_index}");
        let mut events = logs[log_index].clone();
        let original_id = std::mem::replace(&mut events[0]["id"], json!(id));
        events
            .iter_mut()
            .filter(|event| event["data"]["sessionId"] == original_id)
            .for_each(|event| event["data"]["sessionId"] = json!(id));
        mutations.insert(
            id.clone(),
            format!("{event_type} {}", mutate_event(&mut events[line_index], &mut rng)),
        );
        let mut session = Session::new(&id);
        session.header = events[0].clone();
        let body: String = events[1..].iter().map(|event| format!("{event}\n")).collect();
        homes[mutant_index / MUTANTS_PER_HOME]
            .store_log(&session, &[session.encode_log(), encode_frame(body.as_bytes())].concat());
    }

    let load_results =
        load_on_two_threads(&homes, |home| dsh::read_load_results(home, &home.list_session_ids()));
    let (mut false_negative_count, mut false_positive_count) = (0, 0);
    let reports: Vec<_> = homes
        .iter()
        .flat_map(|home| home.run_command("dsh-fsck --all").parse_stdout_records())
        .collect();
    assert_eq!((reports.len(), load_results.len()), (mutant_count, mutant_count));
    let mut exempt_count = 0;
    for report in reports {
        let id = report["session"].as_str().unwrap();
        // DSH 0.2.1 cannot judge what a later release made valid, or what no known release writes.
        let exempt_code =
            if report["ok"] == true { "requires-newer-dsh" } else { "unknown-schema" };
        let is_exempt = report["findings"][0]["code"] == exempt_code;
        if report["ok"] != load_results[id]["ok"] && is_exempt {
            exempt_count += 1;
            println!("{}: exempt as {exempt_code}", mutations[id]);
        } else if report["ok"] != load_results[id]["ok"] {
            *if report["ok"] == true {
                &mut false_negative_count
            } else {
                &mut false_positive_count
            } += 1;
            println!(
                "{}: DSH reports {}, dsh-fsck reports {}",
                mutations[id], load_results[id]["error"], report["findings"][0]["message"]
            );
        }
    }
    let rejected_count =
        load_results.values().filter(|load_result| load_result["ok"] == false).count();
    println!(
        "{mutant_count} mutants, {rejected_count} rejected by DSH: {false_negative_count} false negatives, {false_positive_count} false positives, {exempt_count} exempt"
    );

    let repaired_results = load_on_two_threads(&homes, |home| {
        let reports = home.run_command("dsh-fsck --all --repair --force").parse_stdout_records();
        let repaired_reports = reports.iter().filter(|report| report["saved"].is_string());
        let ids: Vec<_> =
            repaired_reports.map(|report| report["session"].as_str().unwrap().to_owned()).collect();
        dsh::read_load_results(home, &ids)
    });
    for (id, load_result) in &load_results {
        if load_result["ok"] == false && !repaired_results.contains_key(id) {
            println!("{}: not repaired, DSH reports {}", mutations[id], load_result["error"]);
        }
    }
    let (mut repaired_count, mut failed_repair_count) = (0, 0);
    for (id, load_result) in repaired_results {
        repaired_count +=
            usize::from(load_results[&id]["ok"] == false && load_result["ok"] == true);
        if load_result["ok"] == false {
            failed_repair_count += 1;
            println!("{}: after repair, DSH reports {}", mutations[&id], load_result["error"]);
        }
    }
    println!("{repaired_count} repaired logs now load, {failed_repair_count} are still rejected");
    assert!(
        false_positive_count == 0
            && false_negative_count * 200 <= mutant_count
            && failed_repair_count == 0
    );
    repaired_count as f64 / rejected_count.max(1) as f64
}
