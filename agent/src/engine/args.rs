//! The arguments of the engine's operations.

use std::num::NonZeroU64;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::frame::Key;
use super::net::Fingerprint;
use crate::error::{Error, Result};
use crate::protocol::paths::{Absolute, Name};
use crate::store::drafts::Destination;
use crate::store::landing::Landing;
use crate::transit::cut::MAX_PLAIN;

const MAX_PATHS: usize = 64;
const MAX_LINK_NAME: usize = 512;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Open {
    pub spool: Absolute,
    #[serde(default = "Seconds::idle")]
    pub idle_s: Seconds,
    pub listen: Option<Listen>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Listen {
    pub bind: Vec<String>,
    #[serde(default)]
    pub port: u16,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Move {
    pub spool: Absolute,
    pub link: Link,
    pub transfer: Transfer,
    #[serde(default)]
    pub timeline: bool,
    /// For the receiver. Without it, the volume goes to the spool.
    pub landing: Option<Landing>,
    /// In place of that, for a round of a shot that isn't complete.
    pub drafts: Option<Destination>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Warm {
    pub spool: Absolute,
    pub link: Link,
    pub sends: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetRate {
    pub spool: Absolute,
    pub link: String,
    pub rate_bps: Rate,
    #[serde(rename = "turn")]
    pub rate_serial: Option<u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stop {
    pub spool: Absolute,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Link {
    pub name: String,
    pub peer: Fingerprint,
    pub rate_bps: Rate,
    /// Orders the rates that several callers give. One with a lower number than the last is ignored.
    #[serde(rename = "turn")]
    pub rate_serial: Option<u64>,
    #[serde(default = "yes")]
    pub encrypt: bool,
    pub dial: bool,
    pub paths: Vec<Path>,
    #[serde(default = "Seconds::stall")]
    pub stall_s: Seconds,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Path {
    pub local: Option<String>,
    pub remote: String,
    pub port: u16,
    pub rate_bps: Option<Rate>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Transfer {
    pub volume: Name,
    #[serde(default)]
    pub lease: u64,
    pub size: u64,
    #[serde(default)]
    pub hash: String,
    #[serde(default)]
    pub priority: i64,
    #[serde(default)]
    pub content: Content,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Content {
    /// A pattern that is checked and discarded, to test a link.
    Generated,
    /// Any file at the image's place, to test a link with its disks.
    #[default]
    Plain,
    /// A volume that may not be sealed yet. `hash` is its layout's.
    Layout,
    /// A sealed volume. `hash` is its manifest's, and in a spool it becomes a finished image.
    Manifest,
}

fn yes() -> bool {
    true
}

impl Move {
    pub fn check(&self) -> Result<()> {
        if self.transfer.size > MAX_PLAIN {
            let limit = MAX_PLAIN >> 40;
            let message = format!("an image has at most {limit} TiB; lower `volume_size`");
            return Err(Error::bad_request(message));
        }
        self.link.check()
    }
}

impl Link {
    pub fn check(&self) -> Result<()> {
        let fault = if !(1..=MAX_PATHS).contains(&self.paths.len()) {
            format!("a link needs 1 to {MAX_PATHS} `paths`")
        } else if self.name.len() > MAX_LINK_NAME {
            format!("a link's name has at most {MAX_LINK_NAME} bytes; shorten the sites' names")
        } else {
            return Ok(());
        };
        Err(Error::bad_request(fault))
    }

    /// The most that each path may carry, in bytes a second, whatever the link's rate becomes.
    pub fn path_rates(&self) -> Vec<f64> {
        let own = |path: &Path| {
            // An only path that merely repeats the link's rate follows it when it is raised.
            let repeats = |rate: &Rate| self.paths.len() == 1 && *rate >= self.rate_bps;
            path.rate_bps.filter(|rate| !repeats(rate))
        };
        let rate = |path| own(path).map_or(f64::INFINITY, Rate::bytes);
        self.paths.iter().map(rate).collect()
    }
}

impl std::fmt::Display for Path {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.remote.contains(':') {
            write!(f, "[{}]:{}", self.remote, self.port)
        } else {
            write!(f, "{}:{}", self.remote, self.port)
        }
    }
}

impl Transfer {
    /// What the two ends' calls must agree on to meet.
    pub fn key(&self) -> Key {
        let (volume, hash, size, content) = (&self.volume, &self.hash, self.size, self.content);
        *blake3::hash(format!("{volume}/{size}/{content:?}/{hash}").as_bytes()).as_bytes()
    }

    /// The same for the text of the layout or manifest, which crosses the link first.
    pub fn text_key(&self) -> Key {
        *blake3::hash(&self.key()).as_bytes()
    }
}

/// Bits a second.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(try_from = "f64")]
pub struct Rate(NonZeroU64);

impl TryFrom<f64> for Rate {
    type Error = String;

    fn try_from(bps: f64) -> Result<Self, String> {
        let rate = NonZeroU64::new(bps as u64).map(Self);
        rate.ok_or_else(|| format!("`rate_bps` must be at least 1, not {bps}"))
    }
}

impl Rate {
    /// Bytes a second, which is how the engine counts.
    pub fn bytes(self) -> f64 {
        self.0.get() as f64 / 8.0
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "f64")]
pub struct Seconds(f64);

impl TryFrom<f64> for Seconds {
    type Error = String;

    fn try_from(seconds: f64) -> Result<Self, String> {
        if seconds > 0.0 && seconds <= 1e9 {
            Ok(Self(seconds))
        } else {
            Err(format!(
                "`idle_s` and `stall_s` must be above 0 and at most 1e9, not {seconds}"
            ))
        }
    }
}

impl Seconds {
    pub fn idle() -> Self {
        Self(20.0)
    }

    fn stall() -> Self {
        Self(30.0)
    }

    pub fn duration(self) -> Duration {
        Duration::from_secs_f64(self.0)
    }
}
