//! How many connections a path needs. It does no I/O, and is told the time.

use std::time::{Duration, Instant};

/// The bytes in flight that one connection is expected to carry. Stock kernels allow ten times
/// as much, but this much is reached in the third round trip and survives some loss.
const SHARE: f64 = 360e3;
/// Below this round trip windows open quickly enough for larger shares, up to `MAX_SHARE`.
/// They are cheaper, because TCP cuts a faster connection's data into larger packets.
const FAR: f64 = 0.2;
const MAX_SHARE: f64 = 1.5e6;
/// Below this share, more connections only make more loss.
const MIN_SHARE: f64 = 32e3;
/// Bytes a second that one connection, and so one core, is expected to carry.
const CONNECTION_RATE: f64 = 500e6;
const MIN_SIZE: usize = 4;
pub const MAX_SIZE: usize = 2048;
const GROWTH: f64 = 1.4;
/// New connections need this many round trips to connect and to open their windows.
const SETTLE_RTTS: u32 = 7;
const MIN_SETTLE: Duration = Duration::from_millis(500);

/// The size that a path starts with. `rate` is in bytes a second.
pub fn size_for(rate: f64, rtt: Duration) -> usize {
    let share = (SHARE * FAR / rtt.as_secs_f64()).clamp(SHARE, MAX_SHARE);
    let for_distance = rate * rtt.as_secs_f64() / share;
    let for_speed = (rate / CONNECTION_RATE).min(32.0);
    (for_distance.max(for_speed).ceil() as usize).clamp(MIN_SIZE, MAX_SIZE)
}

/// What an unanswered first connect says of the round trip. Dialling on this lower bound has the
/// whole pool under way when the answer comes, and costs a LAN nothing.
pub fn rtt_at_least(waited: Duration) -> Duration {
    if waited < Duration::from_millis(10) {
        return Duration::ZERO;
    }
    waited.min(Duration::from_millis(500))
}

/// How the connections coped since the last review.
#[derive(Clone, Copy, PartialEq)]
pub enum Supply {
    /// Chunks waited for a connection, and neither congestion nor either end was the reason.
    Short,
    Ample,
    Unknown,
}

pub struct Pool {
    size: usize,
    /// How far loss or small buffers have shown `size_for` to be too low.
    boost: f64,
    changed: Instant,
}

impl Pool {
    pub fn new(now: Instant) -> Self {
        Self {
            size: 0,
            boost: 1.0,
            changed: now,
        }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Windows shrink while a path is idle, so what follows says nothing about the size.
    pub fn restart(&mut self, now: Instant) {
        self.changed = now;
    }

    pub fn review(&mut self, now: Instant, rate: f64, rtt: Duration, supply: Supply) {
        let base = size_for(rate, rtt) as f64;
        let settled = now - self.changed >= (rtt * SETTLE_RTTS).max(MIN_SETTLE);
        match supply {
            Supply::Short if settled => {
                self.boost = GROWTH * self.boost.max(self.size as f64 / base)
            }
            Supply::Ample => self.boost *= 0.998,
            _ => {}
        }
        let most = (rate * rtt.as_secs_f64() / MIN_SHARE).max(base * 2.0);
        self.boost = self.boost.clamp(1.0, most / base);
        let wanted = ((base * self.boost).ceil() as usize).min(MAX_SIZE);
        // Closing a connection throws its window away, so a small surplus is kept.
        if wanted > self.size || wanted < self.size / 2 {
            (self.size, self.changed) = (wanted, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RTT: Duration = Duration::from_millis(200);

    /// The size after a minute on a path where a connection carries `each` bytes a second.
    fn settle(pool: &mut Pool, start: Instant, rate: f64, each: f64) -> usize {
        for round in 0..300 {
            let short = pool.size() as f64 * each < rate;
            let supply = if short { Supply::Short } else { Supply::Ample };
            pool.review(start + RTT * round, rate, RTT, supply);
        }
        pool.size()
    }

    #[test]
    fn a_lan_gets_a_few_connections_and_an_ocean_many() {
        assert_eq!(size_for(1.25e9, Duration::from_micros(200)), 4);
        assert!((1000..1200).contains(&size_for(1e9, 2 * RTT)));
        assert_eq!(size_for(1e12, 2 * RTT), MAX_SIZE);
    }

    #[test]
    fn the_pool_grows_until_weak_connections_carry_the_rate() {
        let start = Instant::now();
        let size = settle(&mut Pool::new(start), start, 5e8, 6e5);
        assert!((834..1200).contains(&size), "{size}");
    }

    #[test]
    fn growth_ends_where_it_cannot_help() {
        let start = Instant::now();
        assert_eq!(settle(&mut Pool::new(start), start, 1.6e7, 1.0), 100);
    }

    #[test]
    fn the_pool_shrinks_with_the_rate() {
        let start = Instant::now();
        let mut pool = Pool::new(start);
        assert_eq!(settle(&mut pool, start, 1e9, 1e7), size_for(1e9, RTT));
        assert_eq!(
            settle(&mut pool, start + RTT * 300, 1e8, 1e7),
            size_for(1e8, RTT)
        );
    }
}
