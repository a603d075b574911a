//! Names what kept a link from its rate, from what the sender spent its time waiting for.

use serde::Serialize;

/// The rate counts as missed below this share of it...
const MISSED_BELOW: f64 = 0.92;
/// ...if that has also cost this many seconds, so that a tiny volume blames nobody.
const MIN_LOST: f64 = 0.08;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Bottleneck {
    #[serde(rename = "sender disk")]
    SenderDisk,
    #[serde(rename = "network")]
    Network,
    #[serde(rename = "receiver disk")]
    ReceiverDisk,
    #[serde(rename = "cpu")]
    Cpu,
}

const ALL: [Bottleneck; 4] = [
    Bottleneck::SenderDisk,
    Bottleneck::Network,
    Bottleneck::ReceiverDisk,
    Bottleneck::Cpu,
];

/// Running totals of one session. The difference of two describes the time between them.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    /// Seconds with something to send, and the bytes that the set rate allowed in them.
    pub busy: f64,
    pub allowed: f64,
    pub sent: f64,
    pub delivered: f64,
    pub segments: f64,
    pub retransmitted: f64,
    waited: [f64; ALL.len()],
}

impl Tally {
    /// Counts busy time. With no `cause`, the sender was waiting for the set rate itself.
    pub fn spend(&mut self, seconds: f64, rate: f64, cause: Option<Bottleneck>) {
        self.busy += seconds;
        self.allowed += seconds * rate;
        if let Some(cause) = cause {
            self.waited[cause as usize] += seconds;
        }
    }

    pub fn retransmitted_since(&self, then: &Self) -> f64 {
        (self.retransmitted - then.retransmitted) / (self.segments - then.segments).max(1.0)
    }

    pub fn bottleneck_since(&self, then: &Self) -> Option<Bottleneck> {
        let share = (self.sent - then.sent) / (self.allowed - then.allowed).max(1.0);
        let lost = (self.busy - then.busy) * (1.0 - share);
        if share >= MISSED_BELOW || lost < MIN_LOST {
            return None;
        }
        let waited =
            |cause: &Bottleneck| self.waited[*cause as usize] - then.waited[*cause as usize];
        // Time that was lost without waiting for anything was lost off the processor.
        if ALL.iter().map(waited).sum::<f64>() < lost / 3.0 {
            return Some(Bottleneck::Cpu);
        }
        ALL.into_iter()
            .max_by(|a, b| waited(a).total_cmp(&waited(b)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(sent: f64, waits: &[(f64, Option<Bottleneck>)]) -> Option<Bottleneck> {
        let mut tally = Tally {
            sent,
            ..Tally::default()
        };
        waits
            .iter()
            .for_each(|&(seconds, cause)| tally.spend(seconds, 100.0, cause));
        tally.bottleneck_since(&Tally::default())
    }

    #[test]
    fn nothing_is_blamed_while_the_rate_holds() {
        assert_eq!(verdict(970.0, &[(10.0, Some(Bottleneck::Network))]), None);
        assert_eq!(verdict(0.0, &[(0.01, Some(Bottleneck::SenderDisk))]), None);
    }

    #[test]
    fn the_longest_wait_is_blamed() {
        for cause in ALL {
            let waits = [
                (6.0, None),
                (1.0, Some(Bottleneck::Network)),
                (3.0, Some(cause)),
            ];
            assert_eq!(verdict(600.0, &waits), Some(cause));
        }
    }

    #[test]
    fn a_loss_without_a_wait_is_the_processors() {
        assert_eq!(verdict(600.0, &[(10.0, None)]), Some(Bottleneck::Cpu));
    }
}
