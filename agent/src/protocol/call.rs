//! What a handler can do besides returning: report, and notice that it should stop.

use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::error::{Code, Error, Kind, Result};

const PROGRESS_EVERY: Duration = Duration::from_secs(1);
const POLL_EVERY: Duration = Duration::from_millis(10);

/// One running call. Clones refer to the same call, and any thread may use them.
#[derive(Clone)]
pub struct Call(Arc<State>);

struct State {
    /// None for work that no caller listens to.
    id: Option<u64>,
    cancelled: AtomicBool,
    last_progress: Mutex<Option<Instant>>,
}

impl Call {
    pub(super) fn new(id: Option<u64>) -> Self {
        Self(Arc::new(State {
            id,
            cancelled: false.into(),
            last_progress: None.into(),
        }))
    }

    /// A call whose events go nowhere, for work outside `serve`.
    pub fn detached() -> Self {
        Self::new(None)
    }

    pub fn cancel(&self) {
        self.0.cancelled.store(true, Ordering::Relaxed);
    }

    /// Fails once the call is cancelled. Cheap enough for inner loops.
    pub fn check(&self) -> Result<()> {
        if self.0.cancelled.load(Ordering::Relaxed) {
            return Err(Error::new(
                Kind::Cancelled,
                Code::Cancelled,
                "the call was cancelled",
            ));
        }
        Ok(())
    }

    /// Tries `attempt` until it gives a value or fails, or the call is cancelled.
    pub fn wait_for<T>(&self, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        loop {
            self.check()?;
            if let Some(value) = attempt()? {
                return Ok(value);
            }
            std::thread::sleep(POLL_EVERY);
        }
    }

    /// Blocks while the caller isn't reading, which bounds the memory of a listing.
    pub fn event(&self, event: &impl Serialize) {
        #[derive(Serialize)]
        struct Line<E> {
            id: u64,
            event: E,
        }
        if let Some(id) = self.0.id
            && !send(&Line { id, event })
        {
            self.cancel();
        }
    }

    /// Sends the first report, and then at most one a second.
    pub fn progress(&self, done: u64, total: u64) {
        let Ok(mut last) = self.0.last_progress.try_lock() else {
            return;
        };
        if last.is_none_or(|last| last.elapsed() >= PROGRESS_EVERY) {
            *last = Some(Instant::now());
            self.event(&serde_json::json!({"bytes": done, "total": total}));
        }
    }

    /// Adds up the bytes that any thread gives it, and reports them as `progress`.
    pub fn meter(&self, total: u64) -> impl Fn(u64) + Sync {
        let done = AtomicU64::new(0);
        move |bytes| self.progress(done.fetch_add(bytes, Ordering::Relaxed) + bytes, total)
    }
}

/// Writes one whole line, and tells whether the caller is still there.
pub(super) fn send(message: &impl Serialize) -> bool {
    let Ok(mut line) = serde_json::to_vec(message) else {
        return false;
    };
    line.push(b'\n');
    std::io::stdout().lock().write_all(&line).is_ok()
}

/// Stops long work when its call is cancelled or fenced.
pub type Check<'a> = &'a (dyn Fn() -> Result<()> + Sync);
