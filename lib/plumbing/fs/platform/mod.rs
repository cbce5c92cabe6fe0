//! Platform-specific code.

cfg_select! {
    unix => {
        mod unix;
        pub use unix::*;
    }
    windows => {
        mod windows;
        pub use windows::*;
    }
    _ => {
        compile_error!("DSH's session lock exists only on Unix and Windows");
    }
}

use std::{
    path::Path,
    sync::{Arc, OnceLock},
    thread,
};

/// Reports which locks are held, without acquiring them where the platform allows.
#[derive(Default)]
pub struct HeldLocks {
    table: Arc<OnceLock<Option<LockTable>>>,
    prefetch_started: OnceLock<()>,
}

impl HeldLocks {
    /// Uses the portable method, which acquires each lock briefly.
    pub fn new_probing() -> Self {
        Self { table: Arc::new(None.into()), ..Self::default() }
    }

    /// Reads the lock table on a thread. On Linux that takes about 10 ms, nearly all of it blocked.
    pub fn prefetch_table(&self) {
        self.prefetch_started.get_or_init(|| {
            let table = self.table.clone();
            // If the thread fails to spawn, the first call to `contains` reads the table.
            let _ = thread::Builder::new().spawn(move || _ = table.get_or_init(LockTable::read));
        });
    }

    pub fn contains(&self, lock_path: &Path) -> bool {
        let table = self.table.get_or_init(LockTable::read).as_ref();
        table.map_or_else(|| Lock::is_held(lock_path), |table| table.contains(lock_path))
    }
}
