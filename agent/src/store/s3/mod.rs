//! Stores in S3, reached through s5cmd. Nothing counts as stored until it has been read back.

mod client;
mod fetch;
mod paths;
mod process;
mod publish;
mod put;

use std::fmt;
use std::path::Path;

use serde::Deserialize;

pub use self::client::{Client, Object};
pub use self::fetch::{fetch, path_of};
pub use self::paths::object_key;
pub use self::publish::{publish_files, publish_volume};
use crate::child::Environment;
use crate::error::Result;
use crate::paths::Absolute;
use crate::protocol::Check;
use crate::spool;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Login {
    s5cmd: String,
    flags: Vec<String>,
    env: Environment,
    /// For locks, and for small objects on their way.
    spool: Absolute,
}

/// A prefix in a bucket.
pub struct Bucket {
    url: String,
    login: Login,
}

impl Bucket {
    pub fn new(url: String, login: Login) -> Result<Self, String> {
        let odd = url.ends_with('/') || url.contains(|c: char| c.is_control() || "*?".contains(c));
        if odd || !url.starts_with("s3://") {
            return Err(format!("the store {url:?} must be like s3://bucket/prefix"));
        }
        Ok(Self { url, login })
    }

    pub fn client<'a>(&'a self, check: Check<'a>) -> Client<'a> {
        Client {
            bucket: self,
            check,
        }
    }

    pub fn spool(&self) -> Result<&Path> {
        spool::make(&self.login.spool)?;
        Ok(&self.login.spool)
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.url.fmt(f)
    }
}
