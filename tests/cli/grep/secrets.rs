//! Detection of secrets. Keys are generated at run time, so that the source contains none.

use fastrand::Rng;
use plumbing::ops::{
    self,
    grep::secrets::{SecretReference, read_secrets},
};

use crate::support::{Home, Session};

/// Returns a rule, a secret and a text that contains it, for each supported kind of secret.
fn generate_secrets(rng: &mut Rng) -> Vec<(&'static str, String, String)> {
    let mut generate = |radix: u32, length: usize| -> String {
        (0..length)
            .map(|_| if radix == 62 { rng.alphanumeric() } else { rng.digit(radix) })
            .collect()
    };
    let prefixed_keys = [
        ("deepseek", "sk-", generate(16, 32)),
        ("openai", "sk-proj-", generate(62, 100)),
        ("anthropic", "sk-ant-api03-", generate(62, 95)),
        ("google", "AIza", generate(62, 35)),
        ("alibaba", "LTAI", generate(62, 20)),
        ("aws", "AKIA", generate(36, 16).to_uppercase()),
        ("github", "ghp_", generate(62, 36)),
        ("gitlab", "glpat-", generate(62, 20)),
        ("npm", "npm_", generate(62, 36)),
        ("pypi", "pypi-", generate(62, 150)),
        ("huggingface", "hf_", generate(62, 34)),
        ("slack", "xoxb-", [generate(10, 12), generate(62, 24)].join("-")),
        ("stripe", "sk_live_", generate(62, 24)),
        ("jwt", "eyJ", [33, 60, 43].map(|length| generate(62, length)).join(".")),
    ];
    let key_label = "RSA PRIVATE KEY";
    let pem_template = format!("-----BEGIN {key_label}-----\n{{}}\n-----END {key_label}-----");
    let embedded_secrets = [
        ("private-key", [64, 64, 20].map(|length| generate(62, length)).join("\n"), &*pem_template),
        ("url-password", generate(62, 12) + "7", "postgres://admin:{}@db/shop"),
        ("assignment", generate(62, 20) + "/" + &generate(62, 19), "AWS_SECRET_ACCESS_KEY={}"),
        ("assignment", generate(16, 40), r#"{"apiKey": "{}"}"#),
        ("assignment", generate(62, 32), "Authorization: Bearer {}"),
        ("assignment", generate(62, 9) + "!a1B2#", "db_password = '{}'"),
    ];
    let prefixed_keys =
        prefixed_keys.map(|(rule, prefix, body)| (rule, format!("{prefix}{body}"), "use\n{}."));
    let secrets = prefixed_keys.into_iter().chain(embedded_secrets);
    secrets
        .map(|(rule, secret, template)| (rule, secret.clone(), template.replace("{}", &secret)))
        .collect()
}

#[test]
fn grep_finds_every_kind_of_secret_and_prints_none() {
    for seed in 0..5 {
        let secrets = generate_secrets(&mut Rng::with_seed(seed));
        let session = secrets.iter().fold(Session::new("s"), |session, (.., text)| {
            session.add_tool_turn(text, &[&serde_json::json!([text]).to_string()], text)
        });
        let home = Home::from_sessions(&[session]);
        let records = home.run_command("dsh-grep --secrets --all").expect_records();
        let rules: Vec<_> = records.iter().map(|record| record["rule"].as_str().unwrap()).collect();
        assert_eq!(rules, secrets.iter().map(|secret| secret.0).collect::<Vec<_>>());
        let references = records.iter().map(|record| SecretReference {
            seq: record["seq"].as_u64().unwrap(),
            index: record["index"].as_u64().unwrap() as usize,
            masked: record["masked"].as_str().unwrap().into(),
        });
        let log = ops::Session::from_path(&home.find_log_path("s"), None).unwrap();
        let resolved_secrets = read_secrets(&log, &references.collect::<Vec<_>>()).unwrap();
        let outputs =
            ["grep --secrets s", "grep --secrets s --text", "cat-log s --markdown --full"]
                .map(|command_line| home.run_command(&format!("dsh-{command_line}")).expect_text())
                .concat();
        for (index, (rule, secret, _)) in secrets.iter().enumerate() {
            assert_eq!(records[index]["turn"], index + 1);
            assert_eq!(resolved_secrets[index].join("\n"), *secret);
            assert!(!outputs.contains(&secret[secret.len() - 8..]), "{rule}");
        }
        home.run_command("dsh-cat-log s --markdown")
            .assert_failure(0, "redacted 41 likely secrets");
        assert!(
            home.run_command("dsh-cat-log s --markdown --no-redact")
                .expect_text()
                .contains(&secrets[1].1)
        );
    }
}

#[test]
fn grep_finds_secrets_in_hidden_text_and_trash() {
    let text = &generate_secrets(&mut Rng::with_seed(1))[0].2;
    let home = Home::from_sessions(
        &["deleted", "hidden"].map(|id| Session::build_plain(id).add_text_turn(text, "ok")),
    );
    home.run_command("dsh-tombstone hidden -t 6").assert_success();
    home.run_command("dsh-rm-session deleted").assert_success();
    let records = home.run_command("dsh-grep --secrets --all").expect_records();
    assert_eq!(
        crate::support::get_field_values(&records, "trash"),
        serde_json::json!([null, true])
    );
    assert_eq!(records[0]["home"], records[1]["home"]);
}

#[test]
fn grep_ignores_placeholders_identifiers_and_hashes() {
    let text = "sk-your-api-key-goes-here ghp_xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx
        https://user:${PASSWORD}@host http://localhost:8080/a@b postgres://user:password@host
        token = getAuthenticationTokenForUser; api_key: process.env.OPENAI_API_KEY
        password = self.read_password2(prompt) commit 3f59c2e1a7b04d6e8f9012c3d4e5f60718293a4b";
    let home = Home::from_sessions(&[Session::new("s").add_text_turn(text, text)]);
    home.assert_refused("", "dsh-grep --secrets s", 1, "");
}
