//! Directories and names as arguments give them.

use std::ops::Deref;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// An absolute path. Arguments may write it with a leading `~/`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Absolute(PathBuf);

impl TryFrom<String> for Absolute {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let path = expand_home(&text);
        if path.is_absolute() {
            Ok(Self(path.components().collect()))
        } else {
            Err(format!(
                "the path {text:?} must be absolute or start with ~/"
            ))
        }
    }
}

impl Deref for Absolute {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl AsRef<Path> for Absolute {
    fn as_ref(&self) -> &Path {
        &self.0
    }
}

pub fn expand_home(text: &str) -> PathBuf {
    match (Path::new(text).strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => text.into(),
    }
}

/// The name of a volume, a source or a lock, which is safe as one component of a path.
///
/// It never starts with a dot, so the agent's own entries in spools and stores can.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if (1..=200).contains(&text.len()) && !text.starts_with('.') && text.chars().all(allowed) {
            Ok(Self(text))
        } else {
            Err(format!(
                "the name {text:?} must be 1 to 200 letters, digits, '-', '_' or '.', \
                 and not start with '.'"
            ))
        }
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl AsRef<Path> for Name {
    fn as_ref(&self) -> &Path {
        Path::new(&self.0)
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
