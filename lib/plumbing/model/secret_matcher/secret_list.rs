//! Parses the file of `dsh-erase --secrets`.

use std::io::Read;

use crate::{
    codec::frames::MAGIC,
    error::{Result, fail},
    events::Header,
    limits::MIB,
};

pub(super) const MIN_SECRET_LENGTH: usize = 8;
const MAX_SECRET_LENGTH: usize = 16_384;

/// Reads UTF-8 or, with a BOM, UTF-16. Returns each line and its value, with the line number.
pub(super) fn read_secret_list(reader: impl Read) -> Result<Vec<(usize, String)>> {
    let mut bytes = Vec::new();
    reader.take(MIB as u64 + 1).read_to_end(&mut bytes)?;
    let first_line = bytes.split(|&byte| byte == b'\n').next().unwrap_or_default();
    if bytes.starts_with(&MAGIC) || Header::parse(first_line).is_ok() {
        fail!(Usage, "the input is a log, not a list of secrets; dsh-erase is not a filter");
    } else if bytes.len() > MIB {
        fail!(Limit, "the list of secrets exceeds 1 MiB");
    }
    let mut text = String::new();
    encoding_rs_io::DecodeReaderBytes::new(&bytes[..]).read_to_string(&mut text)?;
    let text = text.trim_prefix('\u{feff}').replace("\r\n", "\n");
    let mut secrets = Vec::new();
    for (line_number, line) in (1..).zip(text.split(['\r', '\n']).map(str::trim)) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        } else if line.chars().count() < MIN_SECRET_LENGTH {
            fail!(
                Usage,
                "the secret on line {line_number} has under {MIN_SECRET_LENGTH} characters"
            );
        } else if line.chars().count() > MAX_SECRET_LENGTH {
            fail!(
                Limit,
                "the secret on line {line_number} has over {MAX_SECRET_LENGTH} characters"
            );
        }
        let is_long_enough = |value: &&str| value.chars().count() >= MIN_SECRET_LENGTH;
        let value = parse_assigned_value(line).or_else(|| parse_quoted_value(line));
        // A match of the value also covers a line that contains it, and preserves the key and the
        // quotes. A bare `a=b` can itself be the secret, so it is matched whole too.
        let is_bare = !line.contains(['"', '\'', '`', ' ', '\t']);
        let value = value.filter(is_long_enough);
        let whole_line = (value.is_none() || is_bare).then_some(line);
        secrets.extend(whole_line.into_iter().chain(value).map(|text| (line_number, text.into())));
    }
    if secrets.is_empty() {
        fail!(Usage, "no secret was given; put a secret that starts with # in quotes");
    }
    Ok(secrets)
}

/// Parses `KEY=value`, `export KEY="value"`, `KEY: value` or `"KEY": "value",`.
fn parse_assigned_value(line: &str) -> Option<&str> {
    let line = ["export ", "set ", "$env:"]
        .iter()
        .find_map(|prefix| line.strip_prefix(prefix))
        .unwrap_or(line);
    let (key, value) = line.split_at(line.find(['=', ':'])?);
    let value = value
        .strip_prefix('=')
        .or_else(|| value.strip_prefix(':').filter(|value| value.starts_with([' ', '\t', '"'])))?;
    let key = key.trim().trim_matches(['"', '\'']);
    let is_key_char =
        |character: char| character.is_ascii_alphanumeric() || "_-.".contains(character);
    let value = value.trim();
    (!key.is_empty() && key.chars().all(is_key_char)).then(|| {
        parse_quoted_value(value).unwrap_or_else(|| {
            let value = value.split(" #").next().unwrap_or(value).trim_end();
            // The closing quote of a line such as `"KEY=value"`.
            line.chars()
                .next()
                .filter(|first| "\"'".contains(*first))
                .map_or(value, |quote| value.trim_suffix(quote))
        })
    })
}

/// Returns the content of a quoted `text`, which a `,`, a `;` or a comment may follow.
fn parse_quoted_value(text: &str) -> Option<&str> {
    let quote = text.chars().next().filter(|character| "\"'`".contains(*character))?;
    text[1..].match_indices(quote).find_map(|(offset, _)| {
        let rest = text[offset + 2..].trim_start_matches([',', ';']);
        (rest.is_empty() || rest.starts_with([' ', '\t']) && rest.trim_start().starts_with('#'))
            .then(|| &text[1..=offset])
    })
}
