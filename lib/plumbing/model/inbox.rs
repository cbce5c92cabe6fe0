//! The queues of input that DSH has accepted but not yet passed to the model.

use std::collections::VecDeque;

use crate::codec::json::Json;

/// Stores one `T` for each queued message.
pub struct Inbox<T> {
    next_turn: VecDeque<T>,
    next_step: VecDeque<T>,
}

impl<T> Default for Inbox<T> {
    fn default() -> Self {
        Self { next_turn: VecDeque::new(), next_step: VecDeque::new() }
    }
}

impl<T> Inbox<T> {
    /// Applies the `data` of an `agent/inbox/spliced` event, and returns the removed entries. If
    /// the splice is out of bounds, returns the length of the queue as the error.
    pub fn apply_splice(
        &mut self,
        data: Json,
        create_entry: impl FnMut(Json) -> T,
    ) -> Result<Vec<T>, usize> {
        let is_for_turn = data.get("target").equals_str("next-turn");
        let queue = if is_for_turn { &mut self.next_turn } else { &mut self.next_step };
        let removed_count = data.get("removedCount");
        let removed_count =
            if removed_count.is_non_null() { removed_count.as_u64() } else { Some(0) };
        let (start, end) = (data.get("start").as_u64().zip(removed_count))
            .map(|(start, count)| (start, start + count))
            .filter(|&(_, end)| end <= queue.len() as u64)
            .ok_or(queue.len())?;
        let removed_entries = queue.drain(start as usize..end as usize).collect();
        let new_entries = data.get("inserted").iter_items().map(create_entry);
        for (index, entry) in (start as usize..).zip(new_entries) {
            queue.insert(index, entry);
        }
        Ok(removed_entries)
    }

    pub fn iter_entries(&self) -> impl Iterator<Item = &T> {
        self.next_turn.iter().chain(&self.next_step)
    }
}
