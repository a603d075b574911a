//! Gives s5cmd the caller's certificates, and credentials that stay fresh while it runs.
//!
//! They are in files that exist only in the agent's memory. s5cmd opens them through /proc.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant, SystemTime};

use aws_smithy_types::DateTime;
use aws_smithy_types::date_time::Format;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{DupFlags, dup3};

use crate::error::{Context, Kind, Result};
use crate::os::child::Environment;
use crate::protocol::Check;
use crate::s3::login::{Keys, Renewable};

/// s5cmd doesn't try again after a token has expired, so it must have the next one in time.
const RENEW_EVERY: Duration = Duration::from_secs(3);
const CERTIFICATE_FILES: [&str; 2] = ["SSL_CERT_FILE", "AWS_CA_BUNDLE"];

pub struct Login {
    pub env: Environment,
    feed: Option<Feed>,
    _files: Vec<OwnedFd>,
}

struct Feed {
    keys: Keys,
    file: OwnedFd,
    written: Instant,
}

impl Login {
    pub fn new(env: &Environment, certificates: &str, keys: Option<&Renewable>) -> Result<Self> {
        let (mut env, mut files, mut feed) = (env.clone(), Vec::new(), None);
        if !certificates.is_empty() {
            let named = CERTIFICATE_FILES.into_iter().filter_map(std::env::var_os);
            let mut all = Vec::from_iter(named.flat_map(fs::read_to_string));
            all.push(certificates.into());
            let file = in_memory(&all.join("\n"))?;
            // The first adds to the system's certificates. The second would replace them.
            let values = [Some(path(&file)?), None];
            env.extend(CERTIFICATE_FILES.map(String::from).into_iter().zip(values));
            files.push(file);
        }
        if let Some(keys) = keys.cloned().map(Keys::new) {
            let (file, written) = (in_memory(&describe(&keys))?, Instant::now());
            let config = in_memory(&format!(
                "[default]\ncredential_process = cat {}\n",
                path(&file)?
            ))?;
            env.insert("AWS_CONFIG_FILE".into(), Some(path(&config)?));
            files.push(config);
            feed = Some(Feed {
                keys,
                file,
                written,
            });
        }
        Ok(Self {
            env,
            feed,
            _files: files,
        })
    }

    /// Asks the caller for newer credentials, if it is time.
    pub fn refresh(&mut self, check: Check) -> Result<()> {
        let Some(feed) = self
            .feed
            .as_mut()
            .filter(|feed| feed.written.elapsed() >= RENEW_EVERY)
        else {
            return Ok(());
        };
        match feed.keys.renew(&feed.keys.current(), Duration::ZERO, check) {
            // The old ones may still work.
            Err(error) if error.kind == Kind::Temporary => {}
            outcome => _ = outcome?,
        }
        feed.written = Instant::now();
        // Under the same number, so that a reader gets all of either the old or the new text.
        let new = in_memory(&describe(&feed.keys))?;
        dup3(new, &mut feed.file, DupFlags::CLOEXEC).context(|| "renew s5cmd's credentials")
    }
}

/// As a `credential_process` prints them. The early expiry makes s5cmd read them again.
fn describe(keys: &Keys) -> String {
    let (keys, until) = (
        keys.current(),
        DateTime::from(SystemTime::now() + RENEW_EVERY),
    );
    let described = serde_json::json!({
        "Version": 1,
        "AccessKeyId": keys.key,
        "SecretAccessKey": keys.secret,
        "SessionToken": keys.token,
        "Expiration": until.fmt(Format::DateTime).ok(),
    });
    described.to_string()
}

fn in_memory(text: &str) -> Result<OwnedFd> {
    let what = || "make a file in memory";
    let mut file = File::from(memfd_create("s5cmd", MemfdFlags::CLOEXEC).context(what)?);
    file.write_all(text.as_bytes()).context(what)?;
    Ok(file.into())
}

fn path(file: &OwnedFd) -> Result<String> {
    let agent = fs::read_link("/proc/self").context(|| "read /proc")?;
    Ok(format!("/proc/{}/fd/{}", agent.display(), file.as_raw_fd()))
}
