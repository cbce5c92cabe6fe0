//! Processes a sequence in parallel and yields the results in order.

use std::{
    ops::ControlFlow,
    sync::{
        Condvar, LazyLock, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use crate::error::Result;

pub(super) static THREAD_COUNT: LazyLock<usize> = LazyLock::new(|| {
    thread::available_parallelism().map_or(1, |core_count| core_count.get().min(8))
});

/// Process-wide, so that concurrent reads of many logs share `THREAD_COUNT` threads.
static WORKER_COUNT: AtomicUsize = AtomicUsize::new(0);

pub type Flow = Result<ControlFlow<()>>;
pub const CONTINUE: Flow = Ok(ControlFlow::Continue(()));

/// Calls `fold` with `transform(item)` for each item, in order, until `fold` breaks or fails.
///
/// There is no dedicated reader or fold thread. The worker that finishes the next item in order
/// folds it, usually while its bytes are still in that core's cache.
pub fn fold_in_order<I: Iterator + Send, O: Send>(
    items: I,
    transform: impl Fn(I::Item) -> O + Sync,
    mut fold: impl FnMut(O) -> Flow + Send,
) -> Result<()> {
    let mut indexed_items = items.fuse().enumerate();
    let parallel_run = ParallelRun {
        items: Mutex::new(&mut indexed_items),
        transform: &transform,
        fold: Mutex::new(&mut fold),
        queue: Mutex::new(Queue { pending_results: Vec::new(), next_index: 0, outcome: None }),
        has_capacity: Condvar::new(),
    };
    run_on_workers(&|spawn_workers| parallel_run.run_worker(spawn_workers));
    parallel_run.queue.into_inner().unwrap().outcome.unwrap_or(Ok(()))
}

/// Runs `job`. When `job` calls its argument, also runs it on every available worker thread.
fn run_on_workers(job: &(dyn Fn(&dyn Fn()) + Sync)) {
    thread::scope(|scope| {
        job(&|| {
            let reserve_worker =
                |worker_count| (worker_count + 1 < *THREAD_COUNT).then_some(worker_count + 1);
            while WORKER_COUNT.try_update(Relaxed, Relaxed, reserve_worker).is_ok() {
                let worker = thread::Builder::new().spawn_scoped(scope, || {
                    job(&|| ());
                    WORKER_COUNT.fetch_sub(1, Relaxed);
                });
                // A worker that fails to spawn stays in `WORKER_COUNT`, so it is not retried.
                drop(worker);
            }
        });
    });
}

/// Returns `transform(item)` for each of `items`, in order.
pub fn map_in_order<T: Sync, O: Send>(items: &[T], transform: impl Fn(&T) -> O + Sync) -> Vec<O> {
    let mut results = Vec::with_capacity(items.len());
    let transform_batch = |batch: &[T]| batch.iter().map(&transform).collect::<Vec<_>>();
    let outcome = fold_in_order(items.chunks(64), transform_batch, |batch| {
        results.extend(batch);
        CONTINUE
    });
    outcome.map_or_else(|_| unreachable!("collecting results cannot fail"), |()| results)
}

/// The fields are trait objects to avoid monomorphizing this code for each caller.
struct ParallelRun<'a, T, O> {
    items: Mutex<&'a mut (dyn Iterator<Item = (usize, T)> + Send)>,
    transform: &'a (dyn Fn(T) -> O + Sync),
    fold: Mutex<&'a mut (dyn FnMut(O) -> Flow + Send)>,
    queue: Mutex<Queue<O>>,
    has_capacity: Condvar,
}

struct Queue<O> {
    /// Results that are not yet folded, each with its item index.
    pending_results: Vec<(usize, O)>,
    next_index: usize,
    outcome: Option<Result<()>>,
}

impl<T, O> ParallelRun<'_, T, O> {
    fn run_worker(&self, spawn_workers: &dyn Fn()) {
        loop {
            let mut items = self.items.lock().unwrap();
            let Some((index, item)) = items.next() else { return };
            let has_more_items = items.size_hint().1 != Some(0);
            drop(items);
            if has_more_items {
                spawn_workers();
            }
            if self.submit_result(index, (self.transform)(item)).is_break() {
                return;
            }
        }
    }

    fn submit_result(&self, index: usize, result: O) -> ControlFlow<()> {
        const MAX_PENDING_RESULTS: usize = 6;
        let mut queue = self.queue.lock().unwrap();
        queue.pending_results.push((index, result));
        // The result at `next_index` is removed before the fold, so only one thread folds at once.
        while queue.outcome.is_none() {
            let Some(position) =
                queue.pending_results.iter().position(|entry| entry.0 == queue.next_index)
            else {
                break;
            };
            let (_, result) = queue.pending_results.swap_remove(position);
            drop(queue);
            let flow = self.fold.lock().unwrap()(result);
            queue = self.queue.lock().unwrap();
            queue.next_index += 1;
            if !matches!(flow, Ok(ControlFlow::Continue(()))) {
                queue.outcome = Some(flow.map(drop));
            }
            self.has_capacity.notify_all();
        }
        let is_full = |queue: &mut Queue<O>| {
            queue.outcome.is_none() && queue.pending_results.len() >= MAX_PENDING_RESULTS
        };
        match self.has_capacity.wait_while(queue, is_full).unwrap().outcome {
            None => ControlFlow::Continue(()),
            Some(_) => ControlFlow::Break(()),
        }
    }
}
