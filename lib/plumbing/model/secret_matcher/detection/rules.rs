//! The rules that decide whether a candidate is a secret.

use std::ops::Range;

use super::{Detection, MIN_RUN_BYTES, is_run_byte};
use crate::model::secret_matcher::{
    count_escape_bytes, is_token_byte, secret_list::MIN_SECRET_LENGTH,
};

pub(super) const PRIVATE_KEY: &str = "private-key";
pub(super) const ASSIGNMENT: &str = "assignment";
/// Bounds the scan from one candidate, so that the total time stays linear.
const MAX_SECRET_BYTES: usize = 16_384;
const MAX_PASSWORD_BYTES: usize = 256;

type ByteClass = fn(u8) -> bool;
const TOKEN: ByteClass = is_token_byte;
const DOTTED: ByteClass = |byte| is_token_byte(byte) || byte == b'.';
const ALPHANUMERIC: ByteClass = |byte| byte.is_ascii_alphanumeric();
const UPPERCASE: ByteClass = |byte| byte.is_ascii_uppercase() || byte.is_ascii_digit();
const HEX: ByteClass = |byte| byte.is_ascii_hexdigit();
const BASE64: ByteClass = |byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte);
const UNBOUNDED: usize = MAX_SECRET_BYTES;

/// A rule's name, its prefixes, the class of the bytes that follow, and their minimum and maximum
/// number. The first matching rule applies.
const PREFIX_RULES: &[(&str, &[&str], ByteClass, usize, usize)] = &[
    ("anthropic", &["sk-ant-"], TOKEN, 20, UNBOUNDED),
    ("alibaba", &["sk-sp-"], TOKEN, 20, UNBOUNDED),
    // Alibaba's Model Studio keys have the same form.
    ("deepseek", &["sk-"], HEX, 32, 32),
    ("openai", &["sk-proj-", "sk-svcacct-", "sk-admin-", "sk-"], TOKEN, 20, UNBOUNDED),
    ("google", &["AIza"], TOKEN, 30, 45),
    ("google", &["GOCSPX-"], TOKEN, 20, 45),
    ("alibaba", &["LTAI"], ALPHANUMERIC, 12, 26),
    ("aws", &["AKIA", "ASIA"], UPPERCASE, 16, 16),
    ("github", &["ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_"], TOKEN, 30, UNBOUNDED),
    ("gitlab", &["glpat-", "gldt-", "glrt-", "glptt-", "gloas-"], DOTTED, 20, UNBOUNDED),
    ("npm", &["npm_"], ALPHANUMERIC, 30, UNBOUNDED),
    ("pypi", &["pypi-"], TOKEN, 50, UNBOUNDED),
    ("huggingface", &["hf_"], ALPHANUMERIC, 30, UNBOUNDED),
    (
        "slack",
        &["xoxb-", "xoxp-", "xoxa-", "xoxr-", "xoxs-", "xoxe-", "xapp-"],
        TOKEN,
        20,
        UNBOUNDED,
    ),
    (
        "stripe",
        &["sk_live_", "rk_live_", "sk_test_", "rk_test_", "whsec_"],
        ALPHANUMERIC,
        16,
        UNBOUNDED,
    ),
    ("jwt", &["eyJ"], DOTTED, 30, UNBOUNDED),
];
/// A rule's name, and the text that precedes the run of its secret.
const CONTEXT_RULES: &[(&str, &str)] = &[("slack", "hooks.slack."), ("google", "ya29.")];
/// The lowercase suffixes of names to which secrets are assigned.
#[rustfmt::skip]
const SECRET_NAMES: &[&str] = &[
    "key", "token", "secret", "password", "passwd", "pwd", "pass", "passphrase", "credential",
    "credentials", "auth", "authorization", "key_base",
];
const PUBLIC_NAMES: &[&str] = &["public", "publishable", "cache", "idempotency", "page", "policy"];

/// For each first byte of a prefix, a mask of the second bytes modulo 64. Rejects most candidates.
const PREFIX_MASKS: [u64; 256] = {
    let (mut masks, mut rule_index) = ([0; 256], 0);
    while rule_index < PREFIX_RULES.len() {
        let mut prefixes = PREFIX_RULES[rule_index].1;
        while let [prefix, rest @ ..] = prefixes {
            masks[prefix.as_bytes()[0] as usize] |= 1 << (prefix.as_bytes()[1] % 64);
            prefixes = rest;
        }
        rule_index += 1;
    }
    masks
};

fn find_end(text: &[u8], start: usize, max_bytes: usize, class: impl Fn(u8) -> bool) -> usize {
    start + text[start..].iter().take(max_bytes).take_while(|&&byte| class(byte)).count()
}

fn trim_end(text: &[u8], max_bytes: usize, class: impl Fn(u8) -> bool) -> &[u8] {
    let count = text.iter().rev().take(max_bytes).take_while(|&&byte| class(byte)).count();
    &text[..text.len() - count]
}

fn is_quote_or_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'"' | b'\'' | b'`' | b'\\')
}

/// Applies the rules for keys and assignments to a long `run` of token characters.
pub(super) fn match_run(text: &[u8], run: Range<usize>, detections: &mut Vec<Detection>) {
    let mut start = run.start + count_escape_bytes(text, run.start);
    // Skips the end of a color sequence, a percent-encoded byte, or the sign of a line in a diff.
    let digits_end = find_end(text, start, 3, |byte| byte.is_ascii_digit());
    start = match text[..start].last() {
        Some(b'[' | b';') if text[digits_end] == b'm' => digits_end + 1,
        Some(b'%') => start + 2,
        _ => start + usize::from(text[start] == b'-'),
    };
    let separators = memchr::memchr2_iter(b'/', b'+', &text[start..run.end]);
    let previous_count = detections.len();
    for offset in [start].into_iter().chain(separators.map(|index| start + index + 1)) {
        if offset + 2 < run.end
            && PREFIX_MASKS[text[offset] as usize] >> (text[offset + 1] % 64) & 1 == 1
        {
            detections.extend(match_prefixed_key(text, offset));
        }
    }
    if detections.len() == previous_count {
        detections.extend(match_assigned_token(text, start..run.end));
    }
}

fn match_prefixed_key(text: &[u8], start: usize) -> Option<Detection> {
    PREFIX_RULES.iter().find_map(|&(rule, prefixes, class, min_length, max_length)| {
        let prefix = prefixes.iter().find(|prefix| text[start..].starts_with(prefix.as_bytes()))?;
        let body_start = start + prefix.len();
        let body_end = find_end(text, body_start, MAX_SECRET_BYTES, class);
        let body = trim_end(&text[body_start..body_end], 3, |byte| byte == b'.');
        let has_class = |class: fn(&u8) -> bool| body.iter().any(class);
        // Placeholders, such as `sk-your-api-key-goes-here` and `ghp_xxxx`, fail these conditions.
        let is_key = (min_length..=max_length).contains(&body.len())
            && !text.get(body_end).is_some_and(u8::is_ascii_alphanumeric)
            && count_distinct_bytes(body) >= 5
            && (has_class(u8::is_ascii_digit) || has_class(u8::is_ascii_uppercase))
            && (rule != "jwt" || body.iter().filter(|&&byte| byte == b'.').count() >= 2);
        let range = start..body_start + body.len();
        is_key.then_some(Detection { rule, range, prefix_length: prefix.len() })
    })
}

fn count_distinct_bytes(text: &[u8]) -> u32 {
    text.iter().fold(0u128, |set, byte| set | 1 << (byte % 128)).count_ones()
}

/// Whether the character class changes as often as in random text. Capitalization does not count.
fn looks_random(value: &[u8]) -> bool {
    let classify = |byte: &u8| {
        [u8::is_ascii_lowercase, u8::is_ascii_uppercase, u8::is_ascii_digit]
            .iter()
            .position(|class| class(byte))
    };
    let classes = || value.iter().filter_map(classify);
    let change_count =
        classes().zip(classes().skip(1)).filter(|&pair| pair.0 != pair.1 && pair != (1, 0)).count();
    let bytes_per_change = if value.iter().any(u8::is_ascii_digit) { 6 } else { 5 };
    change_count >= 3.max(value.len() / bytes_per_change) && count_distinct_bytes(value) >= 8
}

/// Whether `before` ends with the name of a secret and an assignment operator, or with an HTTP
/// authentication scheme.
fn ends_with_secret_name(before: &[u8]) -> bool {
    let before = trim_end(before, 16, is_quote_or_space);
    let name = trim_end(before, 2, |byte| matches!(byte, b'=' | b':' | b'>'));
    if name.len() == before.len() {
        return [&b"Bearer"[..], b"bearer", b": Basic", b": token", b"-key", b"-token"]
            .iter()
            .any(|scheme| before.ends_with(scheme));
    }
    let name = trim_end(name, 16, |byte| is_quote_or_space(byte) || byte == b']');
    let name = trim_end(name, 3, |byte| byte.is_ascii_digit() || byte == b'_');
    let has_suffix = |suffix: &&str| {
        name[name.len().saturating_sub(suffix.len())..].eq_ignore_ascii_case(suffix.as_bytes())
    };
    // Most candidates are the ids in a log line, whose keys fail on their last byte.
    let last_byte = name.last().map_or(0, u8::to_ascii_lowercase);
    SECRET_NAMES
        .iter()
        .any(|suffix| suffix.as_bytes().last() == Some(&last_byte) && has_suffix(suffix))
        && {
            let name = name[trim_end(name, 64, is_token_byte).len()..].to_ascii_lowercase();
            !PUBLIC_NAMES.iter().any(|word| memchr::memmem::find(&name, word.as_bytes()).is_some())
        }
}

fn match_assigned_token(text: &[u8], run: Range<usize>) -> Option<Detection> {
    let before = &text[..run.start];
    if let Some((rule, _)) =
        CONTEXT_RULES.iter().find(|(_, context)| before.ends_with(context.as_bytes()))
    {
        let start = run.start + if text[run.start..].starts_with(b"com/") { 4 } else { 0 };
        return (run.len() >= 40).then_some(Detection {
            rule,
            range: start..run.end,
            prefix_length: 0,
        });
    }
    let is_value_byte = |byte| is_run_byte(byte) || matches!(byte, b'.' | b'~');
    let start =
        if before.ends_with(b".") { trim_end(before, 16, is_value_byte).len() } else { run.start };
    if !ends_with_secret_name(&text[..start]) {
        return None;
    }
    let end = find_end(text, run.end, MAX_SECRET_BYTES, is_value_byte);
    let end = find_end(text, trim_end(&text[..end], 3, |byte| byte == b'.').len(), 2, |byte| {
        byte == b'='
    });
    let is_secret = end - start >= MIN_RUN_BYTES
        && text.get(end) != Some(&b'(')
        && looks_random(&text[start..end]);
    is_secret.then_some(Detection { rule: ASSIGNMENT, range: start..end, prefix_length: 0 })
}

fn is_placeholder(value: &[u8]) -> bool {
    const WORDS: &[&str] =
        &["password", "passwd", "pass", "pwd", "pw", "secret", "token", "x-oauth-basic"];
    let is_variable =
        |name: &[u8]| name.iter().all(|&byte| byte.is_ascii_alphabetic() || byte == b'_');
    matches!(value, [] | [b'<' | b'{' | b'[', ..] | [b'$' | b'%' | b'#', b'{' | b'(', ..] | b"%s")
        || value.strip_prefix(b"$").is_some_and(is_variable)
        || count_distinct_bytes(value) == 1
        || WORDS.iter().any(|word| value.eq_ignore_ascii_case(word.as_bytes()))
}

/// Matches an assigned password, which can be short and contain punctuation. `offset` is inside
/// the last word of its name.
pub(super) fn match_password_assignment(text: &[u8], offset: usize) -> Option<Detection> {
    let name_end = find_end(text, offset, 8, is_token_byte);
    let start =
        find_end(text, name_end, 16, |byte| is_quote_or_space(byte) || b"]=:>".contains(&byte));
    let is_value_byte = |byte: u8| byte.is_ascii_graphic() && !is_quote_or_space(byte);
    let end = find_end(text, start, MAX_PASSWORD_BYTES, is_value_byte);
    let value = trim_end(&text[start..end], 2, |byte| b",;.".contains(&byte));
    let is_expression =
        !b"\"'".contains(&text[start - 1]) && value.iter().any(|byte| b"([".contains(byte));
    let is_secret = value.len() >= 10
        && !is_expression
        && !is_placeholder(value)
        && value.iter().any(|byte| !byte.is_ascii_alphabetic() && !b"._-/".contains(byte))
        && ends_with_secret_name(&text[..start])
        && looks_random(value);
    is_secret.then_some(Detection {
        rule: ASSIGNMENT,
        range: start..start + value.len(),
        prefix_length: 0,
    })
}

/// Matches `user:password@` at `start`, which follows `://`.
pub(super) fn match_url_password(text: &[u8], start: usize) -> Option<Detection> {
    let is_authority_byte =
        |byte: u8| byte.is_ascii_graphic() && !is_quote_or_space(byte) && !b"/,".contains(&byte);
    let authority = &text[start..find_end(text, start, 2 * MAX_PASSWORD_BYTES, is_authority_byte)];
    let end = start + memchr::memrchr(b'@', authority)?;
    let password_start = start + memchr::memchr(b':', &text[start..end])? + 1;
    let password = &text[password_start..end];
    // A password that could be a word is erased only together with its user name.
    let is_distinctive = password.len() >= MIN_SECRET_LENGTH
        && password.iter().any(u8::is_ascii_alphabetic)
        && (password.iter().any(u8::is_ascii_digit) || looks_random(password));
    let start = if is_distinctive {
        password_start
    } else {
        start.min(end.saturating_sub(MIN_SECRET_LENGTH))
    };
    let start = (start..end).find(|&offset| text[offset].is_ascii())?;
    (!is_placeholder(password)).then_some(Detection {
        rule: "url-password",
        range: start..end,
        prefix_length: 0,
    })
}

/// Matches the body of a PEM or PGP private key. `offset` follows `PRIVATE KEY` in its first line.
pub(super) fn match_private_key(text: &[u8], offset: usize) -> Option<Detection> {
    const MAX_HEADER_BYTES: usize = 200;
    memchr::memmem::find(&text[offset.saturating_sub(40)..offset], b"-BEGIN ")?;
    let mut runs =
        iter_base64_runs(text, offset).take_while(|run| run.start < offset + MAX_HEADER_BYTES);
    // An encrypted key's header has 32 hexadecimal digits.
    let start = runs.find(|run| run.len() > 32)?.start;
    let end = list_base64_lines(text, start).last()?.end;
    Some(Detection { rule: PRIVATE_KEY, range: start..end, prefix_length: 0 })
}

fn iter_base64_runs(text: &[u8], mut offset: usize) -> impl Iterator<Item = Range<usize>> {
    let text = &text[..text.len().min(offset + MAX_SECRET_BYTES)];
    std::iter::from_fn(move || {
        let start = offset + text[offset..].iter().position(|&byte| BASE64(byte))?;
        offset = find_end(text, start, MAX_SECRET_BYTES, BASE64);
        Some(start + count_escape_bytes(text, start)..offset)
    })
}

/// Returns the lines of a key's body from `start` on. Line numbers or indentation may separate them.
pub(super) fn list_base64_lines(text: &[u8], start: usize) -> Vec<Range<usize>> {
    const MAX_GAP_BYTES: usize = 32;
    let mut lines = Vec::<Range<usize>>::new();
    for run in iter_base64_runs(text, start) {
        let gap = lines.last().map_or_default(|line| &text[line.end..run.start]);
        let contains_end = |bytes: &[u8]| memchr::memmem::find(bytes, b"-----").is_some();
        let following = &text[run.end..text.len().min(run.end + MAX_GAP_BYTES)];
        if gap.len() > MAX_GAP_BYTES || contains_end(gap) {
            break;
        } else if run.len() > 32 || run.len() >= MIN_SECRET_LENGTH && contains_end(following) {
            lines.push(run);
        }
    }
    lines
}
