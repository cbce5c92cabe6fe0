//! Finds the other logs that contain the erased messages, or the tasks that they gave to subagents.

use std::{collections::BTreeSet, fs, path::Path};

use aho_corasick::AhoCorasick;
use memchr::memmem;

use super::EraseJob;
use crate::{
    edits::selection::Selection,
    error::{Cause, Error, PathContext, Result},
    events::{Event, Header, Kind, Role, message},
    fs::to_epoch_ms,
    home::{
        Session,
        inventory::message_copies::{self, StoredLog, is_globally_unique},
        session::SessionContext,
        session_graph::SessionGraph,
    },
    model::{History, squash_marker::SquashMarker, turn_list::TurnList},
    ops::erase::{build_skipped_outcome, raw_scan},
    transaction::Transaction,
};

/// The messages of one log that are related to the erased ones.
#[derive(Default)]
pub(super) struct LogMatches {
    /// The messages with the id of an erased one.
    copy_seqs: BTreeSet<u64>,
    /// Whether one of those ids is globally unique.
    pub has_unique_id: bool,
    /// Whether the named session created one of those messages, and did not inherit it.
    pub has_own_message: bool,
    /// The excerpts that DSH inserted because the user mentioned the named session.
    reference_seqs: BTreeSet<u64>,
    /// The messages that an erased call sent to this subagent.
    received_seqs: BTreeSet<u64>,
    squash_marker: Option<SquashMarker>,
    is_incomplete: bool,
}

/// Whether `log` was last written before `time`. A day allows for a wrong clock.
fn was_written_before(log: &Session, time: i64) -> bool {
    const CLOCK_TOLERANCE_MS: i64 = 24 * 3_600_000;
    let modified = fs::metadata(&log.log_path).and_then(|metadata| metadata.modified());
    modified.is_ok_and(|modified| to_epoch_ms(modified) + CLOCK_TOLERANCE_MS < time)
}

impl EraseJob<'_> {
    /// Visits the logs in order of creation, so that each follows those from which it copies.
    pub(super) fn erase_from_related_logs(
        &mut self,
        transaction: &mut Transaction,
        graph: &SessionGraph,
        named_session: &Session,
    ) -> Result<()> {
        let named_header = named_session.read_header()?;
        let mut fork_ids = graph.list_session_files(&named_session.get_id()).list_fork_ids()?;
        fork_ids.insert(named_session.get_id());
        for log in graph.list_stored_logs()? {
            let path = &log.session.log_path;
            self.examined_logs.insert(path.clone());
            // The backups of an erased session are deleted.
            let is_deleted =
                log.is_backup && self.erased_logs.values().any(|erased| erased.id == log.id);
            let is_fork = fork_ids.contains(&log.id);
            if self.erased_logs.contains_key(path)
                || is_deleted
                || !is_fork && was_written_before(&log.session, self.first_time)
            {
                continue;
            }
            match self.erase_from_related_log(transaction, graph, &log, &named_header, is_fork) {
                Err(error) if error.cause == Cause::Busy || self.is_selection_refused => {
                    return Err(error).with_session_context(&log.session);
                }
                Err(error) => {
                    let message =
                        format!("{}: the copy in this log was not erased: {error}", path.display());
                    let error = Error::new(error.cause, message);
                    self.outcome.merge_outcome(build_skipped_outcome(self.home, path, error));
                }
                Ok(()) => {}
            }
        }
        Ok(())
    }

    fn erase_from_related_log(
        &mut self,
        transaction: &mut Transaction,
        graph: &SessionGraph,
        log: &StoredLog,
        named_header: &Header,
        is_fork: bool,
    ) -> Result<()> {
        let path = &log.session.log_path;
        let parent_id = log.header.as_ref().and_then(Header::get_parent_id);
        let parents = || self.erased_logs.values().filter(|erased| Some(&*erased.id) == parent_id);
        let is_started = parents().any(|parent| parent.started_objects.child_ids.contains(&log.id));
        let sent_messages =
            parents().flat_map(|parent| parent.started_objects.sent_messages.clone());
        let mut matches =
            self.find_matches(&log.session, &named_header.id, sent_messages.collect());
        if matches.is_incomplete && !matches.has_unique_id && self.has_raw_copy(path)? {
            return Err(Error::new(Cause::Refused, "it is damaged; see dsh-fsck"));
        }
        let is_later =
            log.header.as_ref().is_some_and(|header| header.created_at >= named_header.created_at);
        let origin_id = matches.squash_marker.as_ref().map(|marker| &*marker.origin);
        let is_squashed_copy =
            self.erased_logs.values().any(|erased| Some(&*erased.id) == origin_id);
        let has_other_origin =
            origin_id.map(|id| graph.find_in_home_or_trash(id)).transpose()?.flatten().is_some();
        let is_copy = is_squashed_copy
            || !has_other_origin && matches.has_unique_id && matches.has_own_message && is_later;
        if !is_fork && !is_copy {
            if matches.has_unique_id {
                self.outcome.notes.push(format!(
                    "{} still has these messages, because it is not a copy of this session; run dsh-erase on it to erase them there",
                    log.session.get_display_name()
                ));
            }
            matches.copy_seqs.clear();
        }
        let LogMatches { mut copy_seqs, mut reference_seqs, received_seqs, is_incomplete, .. } =
            matches;
        copy_seqs.append(&mut reference_seqs);
        if copy_seqs.is_empty() && received_seqs.is_empty() && !is_started && !is_squashed_copy {
            // A migration assigns new ids to the messages of early formats.
            let is_same_format =
                log.header.as_ref().is_some_and(|header| header.version == named_header.version);
            self.unverified_logs
                .extend((is_fork && (is_incomplete || !is_same_format)).then(|| path.clone()));
            return Ok(());
        }
        let select_messages = |history: &History| {
            let mut own_turns = (history.turns.iter())
                .filter(|turn| turn.start_seq >= history.catalog.inherited_event_count);
            let first_turn = own_turns.next().filter(|_| is_started).map(|turn| turn.number);
            let received_turns =
                received_seqs.iter().filter_map(|&seq| super::find_turn_number(history, seq));
            let mut turns = TurnList::default();
            received_turns.chain(first_turn).for_each(|turn| turns.add_range(turn, turn));
            let seqs =
                copy_seqs.iter().copied().filter(|&seq| history.surface.find_by_seq(seq).is_some());
            Some(Selection { turns, seqs: seqs.collect(), ..Selection::default() })
        };
        self.erase_from_log(transaction, &log.session, &select_messages, is_started)
    }

    /// `sent_messages` has the time and text of each message that `log` may have received.
    pub(super) fn find_matches(
        &self,
        log: &Session,
        named_id: &str,
        mut sent_messages: Vec<(i64, Vec<u8>)>,
    ) -> LogMatches {
        let mut matches = LogMatches::default();
        let result = message_copies::visit_messages(log, &mut |event| {
            let id = event.get_message().get("id").get_string_bytes();
            if event.kind == Kind::SquashMarker {
                matches.squash_marker = Some(SquashMarker::from_event(event));
            } else if !id.is_empty() && self.message_ids.contains(&*id) {
                matches.copy_seqs.insert(event.seq);
                matches.has_unique_id |= is_globally_unique(&id);
                matches.has_own_message |= !self.inherited_ids.contains(&*id);
            } else if self.is_quoting_reference(event, named_id) {
                matches.reference_seqs.insert(event.seq);
            } else if let Some(index) =
                sent_messages.iter().position(|sent| is_delivery_of(event, sent))
            {
                sent_messages.remove(index);
                matches.received_seqs.insert(event.seq);
            }
        });
        LogMatches { is_incomplete: !result.unwrap_or(false), ..matches }
    }

    fn is_quoting_reference(&self, event: &Event, named_id: &str) -> bool {
        let (message, line) = (event.get_message(), event.line.bytes);
        message.get_path(&["source", "kind"]).equals_str("session-reference")
            && memmem::find(line, named_id.as_bytes()).is_some()
            && (self.prompt_search.find_prompts(line).next().is_some()
                || (self.named_plan.as_ref()).is_some_and(|plan| {
                    plan.copies.quotes_target(message.get("content"), event.kind)
                }))
    }

    /// Whether the bytes of the damaged log `path` contain the unique id of an erased message.
    fn has_raw_copy(&self, path: &Path) -> Result<bool> {
        let ids = || self.message_ids.iter().filter(|id| is_globally_unique(id));
        let automaton = AhoCorasick::new(ids()).map_err(std::io::Error::other)?;
        let max_id_bytes = ids().map(Vec::len).max().unwrap_or(0);
        raw_scan::search_file(path, max_id_bytes, |bytes| automaton.is_match(bytes))
            .with_path_context(path)
    }
}

fn is_delivery_of(event: &Event, (sent_time, sent_text): &(i64, Vec<u8>)) -> bool {
    let message = event.get_message();
    let source = message.get("source");
    let mut texts = message::iter_blocks(message).map(|block| block.get("text").get_string_bytes());
    event.kind == Kind::Message(Role::User)
        && (source.get("kind").equals_str("user") || source.get("senderSessionId").exists())
        && event.time.is_some_and(|time| time >= *sent_time)
        && texts.any(|text| text.trim_ascii().ends_with(sent_text.trim_ascii()))
}
