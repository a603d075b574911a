//! Lets packets gather before the runtime looks for them, as a network card's interrupt
//! moderation does.
//!
//! On a long path TCP sends two segments at a time. Being woken for each such packet, and reading
//! and acknowledging it alone, takes a third of the processor time.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

const NAP: Duration = Duration::from_millis(1);
/// From this round trip on, the nap costs nothing that matters.
const DISTANT: Duration = Duration::from_millis(8);

static DISTANT_CONNECTIONS: AtomicUsize = AtomicUsize::new(0);

/// Called by a worker that has run out of work, before it waits for more.
pub fn nap() {
    if DISTANT_CONNECTIONS.load(Ordering::Relaxed) > 0 {
        std::thread::sleep(NAP);
    }
}

/// Workers nap while any of these exists.
pub struct Distant(());

impl Distant {
    pub fn new(rtt: Duration) -> Option<Self> {
        (rtt >= DISTANT).then(|| {
            DISTANT_CONNECTIONS.fetch_add(1, Ordering::Relaxed);
            Self(())
        })
    }
}

impl Drop for Distant {
    fn drop(&mut self) {
        DISTANT_CONNECTIONS.fetch_sub(1, Ordering::Relaxed);
    }
}
