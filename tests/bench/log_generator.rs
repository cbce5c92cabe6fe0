//! Large logs in DSH's frame pattern: about three frames and 10 kB of text for each tool step.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    path::{Path, PathBuf},
};

use fastrand::Rng;
use serde_json::json;

use crate::support::{Home, Session, encode_frame};

pub struct LogGenerator {
    pub random: Rng,
    corpus: String,
}

fn read_sources(path: &Path, text: &mut String) {
    if path.is_dir() {
        let mut entries: Vec<_> =
            fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()).collect();
        entries.sort();
        entries.iter().for_each(|path| read_sources(path, text));
    } else {
        text.push_str(&fs::read_to_string(path).unwrap());
    }
}

impl LogGenerator {
    /// Uses this project's source code as the corpus, so that logs compress like a coding agent's.
    pub fn from_source_code(seed: u64) -> Self {
        let mut corpus = String::new();
        read_sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("lib"), &mut corpus);
        Self { random: Rng::with_seed(seed), corpus }
    }

    /// Uses words of common Chinese characters as the corpus: a few frequent, most of them rare.
    pub fn from_chinese_words(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut random_character = || random.char('\u{4e00}'..'\u{5a00}');
        let words: Vec<String> =
            (0..5000).map(|_| [random_character(), random_character()].iter().collect()).collect();
        let generate_word = |index: usize| {
            let word = &words[(random.f64().powi(4) * 5000.0) as usize];
            format!("{word}{}", ["", "", "", "，", "", "", "", "", "。\n"][index % 9])
        };
        let corpus = (0..100_000).map(generate_word).collect();
        Self { random, corpus }
    }

    /// Returns a random excerpt of the corpus, between 0 and `2 * mean_bytes` long.
    pub fn generate_text(&mut self, mean_bytes: usize) -> String {
        let length = self.random.usize(1..2 * mean_bytes);
        let start = self.random.usize(..self.corpus.len() - length);
        let find_char_boundary = |offset| {
            (0..=offset).rev().find(|&offset| self.corpus.is_char_boundary(offset)).unwrap()
        };
        self.corpus[find_char_boundary(start)..find_char_boundary(start + length)].into()
    }

    pub fn add_turn(&mut self, mut session: Session) -> Session {
        session = session.begin_turn(&self.generate_text(900));
        for _ in 0..self.random.usize(..10) {
            let job = json!({
                "jobId": format!("bash-{:x}", self.random.u64(..)), "owner": session.get_id(),
                "kind": "bash", "label": self.generate_text(150), "startedAt": self.random.u64(..1 << 41),
            });
            session = session
                .add_event("job/registered", job.clone())
                .add_event("job/settled", job)
                .end_frame()
                .add_tool_step(&[&self.generate_text(6500)]);
        }
        session.finish_turn_with_answer(&self.generate_text(2600))
    }

    /// Stores `session`, calling `extend_session` until the log has `text_bytes` of text.
    pub fn generate_log(
        &mut self,
        home: &Home,
        mut session: Session,
        text_bytes: usize,
        mut extend_session: impl FnMut(&mut Self, Session) -> Session,
    ) -> PathBuf {
        let path =
            home.store_log(&session, &encode_frame(format!("{}\n", session.header).as_bytes()));
        let mut file = BufWriter::new(File::options().append(true).open(&path).unwrap());
        let mut written_bytes = 0;
        while written_bytes < text_bytes {
            session = extend_session(self, session);
            for batch in session.take_batches() {
                written_bytes += batch.len();
                file.write_all(&encode_frame(batch.as_bytes())).unwrap();
            }
        }
        file.flush().unwrap();
        path
    }

    /// Stores the session `big`, with a subagent in every tenth of its first 1500 turns.
    pub fn generate_log_with_subagents(&mut self, home: &Home, text_bytes: usize) -> PathBuf {
        self.generate_log(home, Session::new("big"), text_bytes, |generator, session| {
            if session.turn % 10 != 0 || session.turn >= 1500 {
                return generator.add_turn(session);
            }
            let child = Session::build_child(&format!("child-{}", session.turn), "big");
            home.store_log(&child, &child.encode_log());
            generator.add_turn(session.add_catalog_row(child.get_id()))
        })
    }

    /// Adds a turn that is mostly model stream, which format v0 stores in packed lines.
    pub fn add_packed_turn(&mut self, session: Session) -> Session {
        session.add_text_turn(&self.generate_text(300), &self.generate_text(3000))
    }
}
