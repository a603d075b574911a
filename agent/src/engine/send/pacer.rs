//! The token bucket. It does no I/O, and is told the time.

use std::time::{Duration, Instant};

/// Time lost while the engine was off the processor is made up, as far as this. No second is
/// therefore more than 3% above the rate.
const CREDIT: Duration = Duration::from_millis(30);
/// Making up goes no faster than this times the rate, because switches have small buffers.
const PEAK: f64 = 1.2;
/// The longest burst at the interface's own speed.
const BURST: Duration = Duration::from_millis(15);
/// What is made up on a path that is full: little more than the timer's grain.
const TIGHT_CREDIT: Duration = Duration::from_millis(6);

pub struct Pacer {
    /// Bytes a second.
    rate: f64,
    credit: Duration,
    /// Bytes that may go. A chunk is sent whole, so both can be in debt.
    sustained: f64,
    peak: f64,
    filled: Instant,
}

impl Pacer {
    pub fn new(now: Instant, rate: f64) -> Self {
        Self {
            rate,
            credit: CREDIT,
            sustained: 0.0,
            peak: 0.0,
            filled: now,
        }
    }

    pub fn rate(&self) -> f64 {
        self.rate
    }

    pub fn set_rate(&mut self, now: Instant, rate: f64) {
        self.fill(now);
        self.rate = rate;
    }

    /// A path that is known to be full has no room for making up.
    pub fn allow_making_up(&mut self, allowed: bool) {
        self.credit = if allowed { CREDIT } else { TIGHT_CREDIT };
    }

    /// How long until a chunk may go; None if it may go now.
    pub fn delay(&mut self, now: Instant) -> Option<Duration> {
        self.fill(now);
        let seconds = (-self.sustained / self.rate).max(-self.peak / (self.rate * PEAK));
        (seconds > 0.0).then(|| Duration::from_secs_f64(seconds))
    }

    pub fn spend(&mut self, bytes: u32) {
        self.sustained -= f64::from(bytes);
        self.peak -= f64::from(bytes);
    }

    fn fill(&mut self, now: Instant) {
        let earned = self.rate * now.saturating_duration_since(self.filled).as_secs_f64();
        self.filled = self.filled.max(now);
        self.sustained = (self.sustained + earned).min(self.rate * self.credit.as_secs_f64());
        self.peak = (self.peak + earned * PEAK).min(self.rate * PEAK * BURST.as_secs_f64());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transit::cut::CHUNK;

    const RATE: f64 = 5e8;

    /// Bytes sent in each millisecond, by a sender that runs only when `awake`.
    fn run(
        pacer: &mut Pacer,
        start: Instant,
        millis: u64,
        awake: impl Fn(u64) -> bool,
    ) -> Vec<f64> {
        let step = |ms| {
            let mut sent = 0.0;
            while awake(ms) && pacer.delay(start + Duration::from_millis(ms)).is_none() {
                pacer.spend(CHUNK as u32);
                sent += CHUNK as f64;
            }
            sent
        };
        (0..millis).map(step).collect()
    }

    #[test]
    fn short_absences_are_made_up() {
        let start = Instant::now();
        let sent = run(&mut Pacer::new(start, RATE), start, 10_000, |ms| {
            ms % 500 >= 25
        });
        let share = sent.iter().sum::<f64>() / (RATE * 10.0);
        assert!((0.999..=1.001).contains(&share), "{share}");
    }

    #[test]
    fn a_long_absence_is_not_followed_by_a_flood() {
        let start = Instant::now();
        let sent = run(&mut Pacer::new(start, RATE), start, 8000, |ms| ms >= 5000);
        let most = |millis| {
            sent.windows(millis)
                .map(|w| w.iter().sum())
                .fold(0.0, f64::max)
        };
        assert!(most(1000) <= RATE * 1.031, "{}", most(1000) / RATE);
        assert!(most(1) <= RATE * 0.019, "{}", most(1) / RATE);
    }

    #[test]
    fn a_new_rate_applies_at_once() {
        let start = Instant::now();
        let mut pacer = Pacer::new(start, 1.0);
        run(&mut pacer, start, 1000, |_| true);
        let later = start + Duration::from_secs(1);
        pacer.set_rate(later, RATE);
        let share = run(&mut pacer, later, 1000, |_| true).iter().sum::<f64>() / RATE;
        assert!((0.99..=1.01).contains(&share), "{share}");
    }
}
