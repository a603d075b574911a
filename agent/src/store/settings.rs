//! A store, as the arguments of a call describe it.

use std::fmt;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::backend::directory::Directory;
use super::backend::{Backend, Storage, collect};
use crate::error::{Kind, Outcome, Result};
use crate::os::permissions::{Access, EVERYBODY};
use crate::protocol::{Call, Check};
use crate::s3::bucket::Bucket;
use crate::s3::login::Login;
use crate::s3::objects::Object;
use crate::volume::key::Key;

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

/// The identity must agree with `site`, `id`, `catalog` and `format`, where those are given.
#[derive(Deserialize)]
#[serde(try_from = "Given")]
pub struct Store {
    pub backend: Box<dyn Backend>,
    pub site: Option<String>,
    pub id: Option<String>,
    /// The id of the calling catalog. Readers that have none leave it out.
    pub catalog: Option<String>,
    pub format: Option<Format>,
    /// For `prepare`: make it if it isn't there.
    pub create: bool,
    group: Option<String>,
    mode: Option<u32>,
    source: OfSource,
}

/// What the source of a call says about who may read it. That overrides the site's settings.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct OfSource {
    group: Option<String>,
    mode: Option<u32>,
    /// It needs credentials.
    private: bool,
    /// The mode of an embargo.
    at_most: Option<u32>,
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
            backend: match given.s3 {
                Some(login) => Box::new(Bucket::new(given.path, login)?),
                None => Box::new(Directory {
                    top: given.path.try_into()?,
                    for_catalog: given.id.is_some(),
                }),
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
            at_most,
        } = &self.source;
        let group = group.as_deref().or(self.group.as_deref());
        Ok(Access::new(group, mode.or(self.mode), *private, call)?.at_most(*at_most))
    }

    /// For the files that all sources share.
    pub fn own_access(&self, call: &Call) -> Result<Access> {
        Ok(Access::new(self.group.as_deref(), self.mode, false, call)?.of(EVERYBODY))
    }

    /// The store's top, unless it is in S3.
    pub fn directory(&self) -> Option<&Path> {
        match self.backend.storage() {
            Storage::Directory(top) => Some(top),
            Storage::S3(_) => None,
        }
    }

    pub fn in_s3(&self) -> bool {
        self.directory().is_none()
    }

    /// The sorted names in `directory`. Those of directories end in `/`.
    pub fn names(&self, directory: &str, call: &Call) -> Result<Vec<Key>> {
        let (mut names, check) = (Vec::new(), &|| call.check());
        self.backend.list(directory, false, check, &mut |entry| {
            names.push(Key(entry.path.into()));
            Ok(())
        })?;
        names.sort();
        Ok(names)
    }

    /// Gives `read` the index and the bytes of each. A damaged one gives an error of its own.
    pub fn read_own<R: Send>(
        &self,
        files: &[Object],
        check: Check,
        read: impl Fn(usize, &mut dyn Read) -> Result<R> + Sync,
    ) -> Result<Vec<Outcome<R>>> {
        let outcomes = collect(files.len(), |keep| {
            self.backend.read_own(files, check, &|index, content| {
                match read(index, content) {
                    Err(error) if error.kind != Kind::Permanent => return Err(error),
                    outcome => keep(index, outcome),
                }
                Ok(())
            })
        })?;
        Ok(outcomes.into_iter().map(|outcome| outcome?).collect())
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.backend.fmt(f)
    }
}
