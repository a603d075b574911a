//! Backs a path off when its set rate is more than it, or the receiver's disk, can take.
//!
//! TCP alone would not: hundreds of connections together overflow any queue. The backoff does no
//! I/O, and is given one sample about every round trip.

use super::bottleneck::Bottleneck;

/// The share of retransmitted segments that counts as congestion on a clean path.
const LOSS: f64 = 0.015;
const MAX_TOLERANCE: f64 = 0.15;
/// Bytes a second. Below this the pool is a few connections, which TCP governs well enough.
const MIN_RATE: f64 = 1e6;
const CUT: f64 = 0.95;
/// Samples that still show what happened before a cut.
const HOLD: u32 = 2;
/// One bad sample may be a hiccup, which TCP gets over by itself.
const STRIKES: u32 = 2;
/// No hiccup loses this much.
const FLOOD: f64 = 0.15;
const GENTLE_RISE: f64 = 0.007;
/// Samples that TCP needs to open its windows again after congestion.
const RECOVERY: u32 = 20;
const SAME_RATE: f64 = 0.25;
const FUTILE_CUTS: u32 = 3;

#[derive(Clone, Copy, Default)]
pub struct Sample {
    /// Bytes a second that the receiver acknowledged.
    pub delivered: f64,
    /// The share of segments that were retransmissions.
    pub loss: f64,
    /// Round trips are far above the path's own, so a deep queue is filling.
    pub queueing: bool,
    pub receiver_disk_bound: bool,
    /// The limit was what held the path back, most of the time.
    pub limited: bool,
}

pub struct Backoff {
    limit: Option<(f64, Bottleneck)>,
    delivered: [f64; 4],
    hold: u32,
    strikes: u32,
    rises: u32,
    /// The rate that the present row of cuts found too much, and the row before it.
    overflowing_at: Option<f64>,
    overflowed_at: f64,
    gentle_below: f64,
    recovering: u32,
    tolerance: f64,
    /// The loss before the present row of cuts, and their number.
    cuts: Option<(f64, u32)>,
}

impl Default for Backoff {
    fn default() -> Self {
        Self {
            limit: None,
            delivered: [0.0; 4],
            hold: 0,
            strikes: 0,
            rises: 0,
            overflowing_at: None,
            overflowed_at: 0.0,
            gentle_below: 0.0,
            recovering: 0,
            tolerance: LOSS,
            cuts: None,
        }
    }
}

impl Backoff {
    pub fn rate(&self, set: f64) -> f64 {
        self.limit.map_or(set, |(limit, _)| limit.min(set))
    }

    /// Why the path is held below its set rate, if it is.
    pub fn cause(&self) -> Option<Bottleneck> {
        self.limit.map(|(_, cause)| cause)
    }

    /// Windows are small after congestion, and more connections would only bring it back.
    pub fn is_recovering(&self) -> bool {
        self.recovering > 0 || self.strikes > 0
    }

    fn is_congested(&self, sample: &Sample) -> bool {
        sample.loss > self.tolerance || sample.queueing
    }

    pub fn review(&mut self, set: f64, sample: &Sample) {
        self.recovering = self.recovering.saturating_sub(1);
        self.delivered.rotate_right(1);
        self.delivered[0] = sample.delivered;
        let (rate, best) = (
            self.rate(set),
            self.delivered.into_iter().fold(0.0, f64::max),
        );
        self.strikes = if self.is_congested(sample) {
            self.strikes.saturating_add(1)
        } else {
            0
        };
        if self.hold > 0 {
            self.hold -= 1;
        } else if self.strikes >= STRIKES || sample.loss > FLOOD {
            if best > rate / 2.0 || rate <= MIN_RATE {
                self.learn_tolerance(sample.loss);
            }

            self.overflowing_at = Some(self.overflowing_at.unwrap_or(0.0).max(best.min(rate)));
            self.recovering = RECOVERY;
            // While windows open or collapse, less is delivered than the path could carry.
            let least = rate / if sample.loss > FLOOD { 3.0 } else { 2.0 };
            self.cut((best.min(rate) * CUT).max(least), Bottleneck::Network);
        } else if sample.receiver_disk_bound {
            // A little above the disk's speed, so that the disk never waits.
            self.cut(
                (best * 1.1).clamp(rate / 2.0, rate),
                Bottleneck::ReceiverDisk,
            );
        } else if self.strikes == 0 {
            self.cuts = None;
            if sample.loss < self.tolerance / 2.0 {
                self.tolerance = (self.tolerance * 0.95).max(LOSS);
            }
            if sample.limited {
                self.rise();
            }
        }
        self.limit.take_if(|(limit, _)| *limit >= set);
    }

    fn cut(&mut self, to: f64, cause: Bottleneck) {
        (self.limit, self.hold, self.rises) = (Some((to.max(MIN_RATE), cause)), HOLD, 0);
    }

    /// Ever faster, since the cause may have passed. But a rate at which the path has overflowed
    /// twice is its capacity, and is approached and passed slowly first.
    fn rise(&mut self) {
        let Some((limit, _)) = &mut self.limit else {
            return;
        };
        if let Some(rate) = self.overflowing_at.take() {
            let before = std::mem::replace(&mut self.overflowed_at, rate);
            let again = (rate - before).abs() < SAME_RATE * rate;
            self.gentle_below = if again { rate * 1.05 } else { 0.0 };
        }
        if *limit < self.gentle_below {
            *limit *= 1.0 + GENTLE_RISE;
        } else {
            self.rises = (self.rises + 1).min(4);
            *limit *= 1.0 + 0.01 * f64::from(1 << self.rises);
        }
    }

    /// Loss that cuts don't lessen comes from a bad line, and yielding to it would never end.
    fn learn_tolerance(&mut self, loss: f64) {
        let (before, count) = self.cuts.get_or_insert((loss, 0));
        *count += 1;
        if *count > FUTILE_CUTS {
            if loss > *before * 0.7 {
                self.tolerance = (loss * 1.5).clamp(LOSS, MAX_TOLERANCE);
            }
            self.cuts = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SET: f64 = 1e9;

    /// Mean goodput and loss over `rounds` on a path that drops what exceeds `capacity`, and
    /// `noise` of the rest. The backoff learns of each round one round late.
    fn run(backoff: &mut Backoff, rounds: u32, capacity: f64, noise: f64) -> (f64, f64) {
        let (mut sent, mut delivered, mut late) = (0.0, 0.0, Sample::default());
        for _ in 0..rounds {
            let rate = backoff.rate(SET);
            backoff.review(SET, &late);
            late = Sample {
                delivered: rate.min(capacity),
                loss: (1.0 - capacity / rate).max(0.0) + noise,
                limited: true,
                ..Sample::default()
            };
            (sent, delivered) = (sent + rate, delivered + late.delivered);
        }
        (delivered / f64::from(rounds), 1.0 - delivered / sent)
    }

    #[test]
    fn a_path_with_room_is_left_at_its_set_rate() {
        assert_eq!(
            run(&mut Backoff::default(), 100, 2.0 * SET, 0.005),
            (SET, 0.0)
        );
    }

    #[test]
    fn a_narrow_path_is_filled_but_not_flooded() {
        for capacity in [SET * 0.9, SET / 4.0, SET / 100.0] {
            let mut backoff = Backoff::default();
            run(&mut backoff, 30, capacity, 0.0);
            let (goodput, loss) = run(&mut backoff, 300, capacity, 0.0);
            assert!(
                goodput > 0.95 * capacity && loss < 0.015,
                "{goodput} {loss}"
            );
            assert_eq!(backoff.cause(), Some(Bottleneck::Network));
        }
    }

    #[test]
    fn the_rate_returns_when_the_path_widens() {
        let mut backoff = Backoff::default();
        run(&mut backoff, 100, SET / 10.0, 0.0);
        run(&mut backoff, 30, 2.0 * SET, 0.0);
        assert_eq!((backoff.rate(SET), backoff.cause()), (SET, None));
    }

    #[test]
    fn steady_random_loss_is_not_taken_for_congestion() {
        let (goodput, _) = run(&mut Backoff::default(), 300, 2.0 * SET, 0.04);
        assert!(goodput > 0.95 * SET, "{goodput}");
    }

    #[test]
    fn a_slow_disk_is_given_a_little_more_than_it_takes() {
        let mut backoff = Backoff::default();
        let sample = Sample {
            delivered: SET / 10.0,
            receiver_disk_bound: true,
            ..Sample::default()
        };
        (0..20).for_each(|_| backoff.review(SET, &sample));
        assert_eq!(backoff.rate(SET), sample.delivered * 1.1);
        assert_eq!(backoff.cause(), Some(Bottleneck::ReceiverDisk));
    }
}
