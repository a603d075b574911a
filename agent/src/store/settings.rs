//! A store, as the arguments of a call describe it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::os::permissions::{Access, EVERYBODY};
use crate::protocol::Call;
use crate::protocol::paths::Absolute;
use crate::s3::{Bucket, Login};
use crate::volume::names;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Files,
    Volumes,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Files => "files",
            Self::Volumes => "volumes",
        })
    }
}

pub enum Place {
    Directory(Absolute),
    S3(Bucket),
}

/// The identity must agree with `site`, `id`, `catalog` and `format`, where those are given.
#[derive(Deserialize)]
#[serde(try_from = "Given")]
pub struct Store {
    pub place: Place,
    pub site: Option<String>,
    pub id: Option<String>,
    /// The id of the catalog that speaks. Readers that have none leave it out.
    pub catalog: Option<String>,
    pub format: Option<Format>,
    /// For `prepare`: make it if it isn't there.
    pub create: bool,
    group: Option<String>,
    mode: Option<u32>,
    source: OfSource,
}

/// What the source of a call says about who may read it. That wins over the site's word.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct OfSource {
    group: Option<String>,
    mode: Option<u32>,
    /// It needs credentials.
    private: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Given {
    path: String,
    site: Option<String>,
    id: Option<String>,
    catalog: Option<String>,
    format: Option<Format>,
    #[serde(default)]
    create: bool,
    group: Option<String>,
    mode: Option<u32>,
    #[serde(default)]
    source: OfSource,
    s3: Option<Login>,
}

impl TryFrom<Given> for Store {
    type Error = String;

    fn try_from(given: Given) -> Result<Self, String> {
        Ok(Self {
            place: match given.s3 {
                Some(login) => Place::S3(Bucket::new(given.path, login)?),
                None => Place::Directory(given.path.try_into()?),
            },
            site: given.site,
            id: given.id,
            catalog: given.catalog,
            format: given.format,
            create: given.create,
            group: given.group,
            mode: given.mode,
            source: given.source,
        })
    }
}

impl Store {
    pub fn access(&self, call: &Call) -> Result<Access> {
        let OfSource {
            group,
            mode,
            private,
        } = &self.source;
        let group = group.as_deref().or(self.group.as_deref());
        Access::new(group, mode.or(self.mode), *private, call)
    }

    /// For the files that all sources share.
    pub fn own_access(&self, call: &Call) -> Result<Access> {
        Ok(Access::new(self.group.as_deref(), self.mode, false, call)?.of(EVERYBODY))
    }

    /// Where a store of files has the key, below its source's folder.
    pub fn path_of(&self, source: &str, key: &[u8]) -> Vec<u8> {
        match &self.place {
            Place::Directory(_) => names::path(key),
            Place::S3(bucket) => bucket.path_of(source, key).into(),
        }
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Place::Directory(path) => path.display().fmt(f),
            Place::S3(bucket) => bucket.fmt(f),
        }
    }
}
