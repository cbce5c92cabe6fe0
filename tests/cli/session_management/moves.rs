//! `dsh-mv-session --from`, and the workspaces that a move creates and removes.

use std::{fs, path::PathBuf};

use serde_json::{Value, json};

use crate::support::{Home, Session};

pub fn store_in_project(home: &Home, mut session: Session, cwd: &str) {
    session.header["cwd"] = cwd.into();
    home.store_log(&session, &session.encode_log());
}

/// Creates the directory `name` in the working directory of the commands.
pub fn create_project(home: &Home, name: &str) -> PathBuf {
    let path = home.temp_directory.path().join(name);
    fs::create_dir_all(&path).unwrap();
    dunce::canonicalize(path).unwrap()
}

pub fn read_cwd(home: &Home, id: &str) -> PathBuf {
    let header = home.run_command(&format!("dsh-cat-log {id} --type none")).expect_record();
    header["cwd"].as_str().unwrap().into()
}

/// Writes one workspace for each (path, title, session ids).
pub fn write_workspaces(home: &Home, workspaces: &[(&str, &str, &[&str])], lists: [&[&str]; 2]) {
    let time = "2026-01-01T00:00:00.000Z";
    let build_row = |(index, (path, title, ids)): (usize, &(&str, &str, &[&str]))| {
        let row = json!({"path": path, "title": title, "sessionIds": ids, "createdAt": time, "updatedAt": time});
        (format!("w{index}"), row)
    };
    let rows: serde_json::Map<_, _> = workspaces.iter().enumerate().map(build_row).collect();
    let global = json!({"initialized": true, "workspaceIds": Vec::from_iter(rows.keys()), "pinnedSessionIds": lists[0], "archivedSessionIds": lists[1]});
    let file = json!({"unit": {"name": "workspace", "version": 2}, "global": global, "tables": {"workspaces": rows}});
    home.write_file("storages/workspace.json", file.to_string());
}

/// Returns the title and the session ids of each workspace, in sidebar order.
pub fn read_sidebar(home: &Home) -> Value {
    let file = home.read_storage("workspace.json");
    let (ids, rows) =
        (file["global"]["workspaceIds"].as_array().unwrap(), &file["tables"]["workspaces"]);
    assert_eq!(ids.len(), rows.as_object().unwrap().len());
    let rows = ids.iter().map(|id| &rows[id.as_str().unwrap()]);
    rows.map(|row| json!([row["title"], row["sessionIds"]])).collect()
}

#[test]
fn from_keeps_relative_paths_and_workspaces_and_is_undone() {
    let home = Home::new();
    for (id, cwd) in [("y", "/old"), ("x", "/old"), ("nested", "/old/api"), ("sibling", "/older")] {
        store_in_project(&home, Session::build_plain(id), cwd);
    }
    store_in_project(&home, Session::build_child("child", "x"), "/old/tree");
    let workspaces: [(_, _, &[_]); 4] = [
        ("/unused", "unused", &[]),
        ("/old", "My shop", &["y", "x"]),
        ("/older", "older", &["sibling"]),
        ("/old/api", "api", &["nested"]),
    ];
    write_workspaces(&home, &workspaces, [&["x"], &["nested"]]);
    let (file_before, sidebar_before) = (home.read_storage("workspace.json"), read_sidebar(&home));
    let project = create_project(&home, "new");

    let result =
        home.run_command("dsh-mv-session --from /old/ new").assert_failure(0, "does not exist");
    assert_eq!(result.get_field_values("session"), json!(["y", "x", "nested"]));
    assert_eq!(
        ["x", "child", "nested", "sibling"].map(|id| read_cwd(&home, id)),
        [project.clone(), project.join("tree"), project.join("api"), "/older".into()]
    );
    assert_eq!(read_sidebar(&home), sidebar_before);
    assert!(!home.read_storage("workspace.json").to_string().contains(r#""/old""#));
    home.assert_refused("", "dsh-mv-session --from /old new", 0, "no session works in /old");

    home.run_command("dsh-restore --last").assert_success();
    assert_eq!(home.read_storage("workspace.json"), file_before);
    assert_eq!(read_cwd(&home, "child"), PathBuf::from("/old/tree"));
}

#[test]
fn workspace_is_removed_only_if_the_move_empties_it() {
    let home = Home::new();
    ["x", "y"].iter().for_each(|id| store_in_project(&home, Session::build_plain(id), "/old"));
    let project = create_project(&home, "new");
    let workspaces: [(_, _, &[_]); 2] =
        [("/old", "shop", &["x", "y", "deleted"]), (project.to_str().unwrap(), "target", &[])];
    write_workspaces(&home, &workspaces, [&[], &[]]);
    home.run_command("dsh-mv-session x new").assert_success();
    assert_eq!(read_sidebar(&home), json!([["shop", ["y", "deleted"]], ["target", ["x"]]]));
    home.run_command("dsh-mv-session y new").assert_success();
    assert_eq!(read_sidebar(&home), json!([["target", ["y", "x"]]]));
    (0..2).for_each(|_| drop(home.run_command("dsh-restore --last").assert_success()));
    assert_eq!(read_sidebar(&home), json!([["shop", ["x", "y"]], ["target", []]]));
}

#[test]
fn from_accepts_windows_macos_and_relative_paths() {
    let home = Home::new();
    let (project, old_project) = (create_project(&home, "new"), create_project(&home, "old"));
    for (index, (cwd, old_directory, relative_path)) in [
        (r"C:\Users\Me\shop\api", "c:/users/me/", Some("shop/api")),
        (r"\\server\share\shop", r"\\server\share", Some("shop")),
        (r"D:\shop", "D:", Some("shop")),
        ("/Users/me/My Shop", "/Users/me", Some("My Shop")),
        (old_project.to_str().unwrap(), "old", Some("")),
        ("/Users/me/../other", "/Users/me", None),
        (r"E:\shop-2", r"E:\shop", None),
    ]
    .into_iter()
    .enumerate()
    {
        let id = format!("s{index}");
        store_in_project(&home, Session::build_plain(&id), cwd);
        home.run_with_args("dsh-mv-session new --from", &[&old_directory]).assert_success();
        assert_eq!(
            read_cwd(&home, &id),
            relative_path.map_or(cwd.into(), |path| project.join(path))
        );
    }
}

#[test]
fn receipt_text_names_a_home_that_is_not_the_default() {
    let (home, other_home) = (Home::with_plain_session(), Home::with_plain_session());
    let suffix = format!("(home: {})", other_home.path.display());
    for command in ["dsh-tombstone plain -t 1", "dsh-mv-session plain .", "dsh-rm-session plain"] {
        let command = format!("{command} --text --home");
        let read_text = |path| home.run_with_args(&command, &[path]).expect_text();
        assert!(read_text(&other_home.path).contains(&suffix), "{command}");
        assert!(!read_text(&home.path).contains("(home: "), "{command}");
    }
}
