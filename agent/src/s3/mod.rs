//! Stores in S3. Nothing counts as stored until it has been read back.

pub mod download;
pub mod errors;
pub mod list;
pub mod login;
pub mod objects;
pub mod paths;
pub mod request;
pub mod tls;
pub mod transport;
pub mod upload;

use std::fmt;
use std::path::Path;

use parking_lot::Mutex;

use self::login::Keys;
use crate::error::Result;
use crate::protocol::Check;
use crate::protocol::paths::Absolute;
use crate::spool;

pub use self::login::{Login, login_from_environment};
pub use self::objects::{Client, Object};
pub use self::paths::object_key;

/// A prefix in a bucket.
pub struct Bucket {
    url: String,
    name: String,
    /// Empty, or with a slash at its end.
    prefix: String,
    endpoint: String,
    /// The server may correct it.
    region: Mutex<String>,
    keys: Box<Keys>,
    spool: Absolute,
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
            spool: login.spool,
        })
    }

    pub fn client<'a>(&'a self, check: Check<'a>) -> Client<'a> {
        Client {
            bucket: self,
            check,
        }
    }

    pub fn spool(&self) -> Result<&Path> {
        spool::make(&self.spool)?;
        Ok(&self.spool)
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.url.fmt(f)
    }
}
