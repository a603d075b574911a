//! A prefix in a bucket, and the client that a call uses for it.

use std::fmt;

use parking_lot::Mutex;

use super::login::{Keys, Login};
use super::tls::Trust;
use crate::error::Result;
use crate::protocol::Check;
use crate::protocol::paths::Absolute;

/// A prefix in a bucket.
pub struct Bucket {
    pub url: String,
    pub name: String,
    /// Empty, or with a slash at its end.
    pub prefix: String,
    pub endpoint: String,
    /// The server may correct it.
    pub region: Mutex<String>,
    pub keys: Box<Keys>,
    pub trust: Trust,
    pub spool: Absolute,
    pub shared: bool,
}

impl Bucket {
    pub fn new(url: String, login: Login) -> Result<Self, String> {
        let odd = url.ends_with('/') || url.contains(|c: char| c.is_control() || "*?".contains(c));
        let Some(place) = url.strip_prefix("s3://").filter(|_| !odd) else {
            return Err(format!("the store {url:?} must be like s3://bucket/prefix"));
        };
        let (name, prefix) = match place.split_once('/') {
            Some((name, prefix)) => (name.into(), format!("{prefix}/")),
            None => (place.into(), String::new()),
        };
        Ok(Self {
            name,
            prefix,
            url,
            endpoint: login.endpoint.trim_end_matches('/').into(),
            region: login.region.into(),
            keys: Keys::new(login.credentials).into(),
            trust: login.trust,
            spool: login.spool,
            shared: login.shared,
        })
    }

    pub fn client<'a>(&'a self, check: Check<'a>) -> Client<'a> {
        Client {
            bucket: self,
            check,
        }
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.url.fmt(f)
    }
}

#[derive(Clone, Copy)]
pub struct Client<'a> {
    pub bucket: &'a Bucket,
    pub check: Check<'a>,
}
