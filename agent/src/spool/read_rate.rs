//! `read_rate`: a token bucket in a file, so that every call on the node draws from it.
//!
//! Bytes are paid for before they are read. Nothing is read on credit, so a call that is killed
//! holds no other back.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::os::lock;
use crate::protocol::Check;
use crate::protocol::paths::{Absolute, Name};

/// The most that a pause saves up, in seconds.
const BURST: f64 = 0.1;
const DRAW_EVERY: Duration = Duration::from_millis(5);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReadRate {
    spool: Absolute,
    name: Name,
    bps: std::num::NonZeroU64,
}

/// Holds a call to its rate, if it has one.
pub struct Throttle(Option<Shared>);

struct Shared {
    path: PathBuf,
    /// The call's threads pay one after the other, or all would start reading at once.
    file: Mutex<File>,
    bytes_per_second: f64,
}

impl Throttle {
    pub fn open(rate: Option<&ReadRate>) -> Result<Self> {
        let Some(ReadRate { spool, name, bps }) = rate else {
            return Ok(Self(None));
        };
        crate::spool::make(spool)?;
        let path = spool.join(format!(".rate-{name}"));
        Ok(Self(Some(Shared {
            file: lock::open(&path).at("open", &path)?.into(),
            path,
            bytes_per_second: bps.get() as f64 / 8.0,
        })))
    }

    /// The most bytes that a pause saves up. None if there is no rate.
    pub fn burst(&self) -> Option<u64> {
        let shared = self.0.as_ref()?;
        Some((BURST * shared.bytes_per_second) as u64)
    }

    /// Waits until `bytes` may be read.
    pub fn take(&self, bytes: u64, check: Check) -> Result<()> {
        let Some(shared) = &self.0 else {
            return Ok(());
        };
        let (file, mut owed) = (shared.file.lock(), bytes as f64);
        loop {
            check()?;
            if lock::attempt(&file, &shared.path)? {
                let drawn = shared.draw(&file, owed);
                flock(&*file, FlockOperation::Unlock).at("unlock", &shared.path)?;
                owed -= drawn.at("update", &shared.path)?;
            }
            if owed <= 0.0 {
                return Ok(());
            }
            std::thread::sleep(DRAW_EVERY);
        }
    }
}

impl Shared {
    fn draw(&self, file: &File, wanted: f64) -> std::io::Result<f64> {
        let mut stored = [0; 8];
        file.read_at(&mut stored, 0)?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH);
        let now = now.unwrap_or_default().as_nanos() as u64;
        let mut bucket = Bucket {
            empty_at: u64::from_le_bytes(stored),
        };
        let drawn = bucket.draw(wanted, self.bytes_per_second, now);
        file.write_all_at(&bucket.empty_at.to_le_bytes(), 0)?;
        Ok(drawn)
    }
}

/// It holds what has flowed in since `empty_at`, in nanoseconds since 1970.
struct Bucket {
    empty_at: u64,
}

impl Bucket {
    fn draw(&mut self, wanted: f64, per_second: f64, now: u64) -> f64 {
        // Clamping also absorbs a clock that was set back.
        let saved = (now.saturating_sub(self.empty_at) as f64 / 1e9).min(BURST);
        let drawn = wanted.min(saved * per_second);
        self.empty_at = now.saturating_sub(((saved - drawn / per_second) * 1e9) as u64);
        drawn
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    #[test]
    fn however_often_it_is_drawn_from_it_gives_the_rate_and_one_burst() {
        for step in [SECOND / 1000, SECOND / 20] {
            let mut bucket = Bucket { empty_at: 0 };
            let times = (100 * SECOND..=110 * SECOND).step_by(step as usize);
            let drawn: f64 = times.map(|now| bucket.draw(1e9, 1000.0, now)).sum();
            assert!((drawn - 10_100.0).abs() < 1.0, "{drawn}");
        }
    }

    #[test]
    fn a_clock_that_was_set_back_stops_nobody() {
        let mut bucket = Bucket {
            empty_at: 9000 * SECOND,
        };
        assert_eq!(bucket.draw(50.0, 1000.0, SECOND), 0.0);
        assert_eq!(bucket.draw(50.0, 1000.0, 2 * SECOND), 50.0);
    }
}
