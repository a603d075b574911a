//! The server and the credentials of a store. They come from the caller, who also renews them.

use std::time::{Duration, Instant};

use configparser::ini::Ini;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::tls::Trust;
use crate::error::{Code, Error, Result};
use crate::protocol::paths::{Absolute, expand_home};
use crate::protocol::{self, Check};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Login {
    /// `{region}` in it stands for the bucket's region.
    pub endpoint: String,
    pub region: String,
    pub credentials: Renewable,
    #[serde(default)]
    pub trust: Trust,
    /// For locks.
    pub spool: Absolute,
    /// Other nodes replace files in the store too.
    #[serde(default)]
    pub shared: bool,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Renewable {
    value: Credentials,
    /// The id of the call that they came with, if the caller can renew them.
    call: Option<u64>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Credentials {
    pub key: String,
    pub secret: String,
    pub token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Renewed {
    Value(Credentials),
    Refusal(String),
}

/// The credentials that all threads of a call share.
pub struct Keys {
    call: Option<u64>,
    /// With the time of the last renewal.
    current: Mutex<(Credentials, Option<Instant>)>,
}

impl Keys {
    pub fn new(given: Renewable) -> Self {
        Self {
            call: given.call,
            current: (given.value, None).into(),
        }
    }

    pub fn current(&self) -> Credentials {
        self.current.lock().0.clone()
    }

    /// Whether there are others than `refused` now. It asks at most once in `interval`.
    pub fn renew(&self, refused: &Credentials, interval: Duration, check: Check) -> Result<bool> {
        let (current, asked) = &mut *self.current.lock();
        if let Some(call) = self.call
            && current == refused
            && asked.is_none_or(|asked| asked.elapsed() >= interval)
        {
            *asked = Some(Instant::now());
            match protocol::renew(call, check)? {
                Renewed::Value(renewed) => *current = renewed,
                Renewed::Refusal(why) => {
                    let message = format!(
                        "cannot renew the S3 credentials: {why}; check where they come from"
                    );
                    return Err(Error::temporary(Code::S3Denied, message));
                }
            }
        }
        Ok(current != refused)
    }
}

/// A `Login` from the AWS variables and profile, for a command that has no caller.
pub fn login_from_environment(endpoint: Option<String>) -> Result<Value> {
    let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    let first = |names: &[&str]| names.iter().find_map(|name| variable(name));
    let profile = first(&["AWS_PROFILE", "AWS_DEFAULT_PROFILE"]).unwrap_or("default".into());
    let files = [
        variable("AWS_SHARED_CREDENTIALS_FILE").unwrap_or("~/.aws/credentials".into()),
        variable("AWS_CONFIG_FILE").unwrap_or("~/.aws/config".into()),
    ];
    let files = files.map(|path| {
        let mut file = Ini::new_cs();
        file.set_inline_comment_symbols(Some(&[]));
        // A file that is missing or can't be read has no profiles.
        let _ = file.load(expand_home(&path));
        file
    });
    let setting = |key: &str| {
        let sections = [profile.clone(), format!("profile {profile}")];
        let look = |file: &Ini| sections.iter().find_map(|section| file.get(section, key));
        files.iter().find_map(look)
    };
    let credentials = |get: &dyn Fn(&str) -> Option<String>| {
        Some(Credentials {
            key: get("aws_access_key_id")?,
            secret: get("aws_secret_access_key")?,
            token: get("aws_session_token"),
        })
    };
    let missing = |what: &str| Error::bad_request(what);
    let credentials = credentials(&|key| variable(&key.to_uppercase()))
        .or_else(|| credentials(&setting))
        .ok_or_else(|| {
            missing(
                "there are no AWS credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, \
                 or AWS_PROFILE to a profile that has keys. For a role, first run: \
                 eval \"$(aws configure export-credentials --format env)\"",
            )
        })?;
    let region = first(&["AWS_REGION", "AWS_DEFAULT_REGION"]).or_else(|| setting("region"));
    let endpoint = endpoint
        .or_else(|| first(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "S3_ENDPOINT_URL"]))
        .or_else(|| setting("endpoint_url"))
        .or_else(|| Some("https://s3.{region}.amazonaws.com".into()).filter(|_| region.is_some()))
        .ok_or_else(|| {
            missing("no S3 server is named: give --endpoint-url, or for AWS set AWS_REGION")
        })?;
    Ok(json!({
        "endpoint": endpoint,
        "region": region.unwrap_or("us-east-1".into()),
        "credentials": {"value": credentials},
        // A reader takes no lock.
        "spool": "/dev/null",
    }))
}
