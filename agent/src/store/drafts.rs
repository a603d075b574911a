//! Where a site keeps the drafts of live shots, and `keep_drafts`, which removes the others.

use std::collections::HashSet;
use std::fs::DirBuilder;
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::landing::insist;
use super::layout::OWN;
use crate::error::{Context, Result};
use crate::os::disk;
use crate::protocol::paths::{Absolute, Name};
use crate::protocol::{Call, Done};
use crate::transit::ahead;
use crate::volume::key::Key;

/// One source's drafts at a site.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Drafts {
    /// A store with this id, or else a spool.
    top: Absolute,
    id: Option<String>,
    source: Name,
}

impl Drafts {
    /// `shot` is the name that the catalog has for it, which need not be a folder's.
    pub fn folder(&self, shot: &Key) -> PathBuf {
        self.directory().join(ahead::name(shot))
    }

    fn directory(&self) -> PathBuf {
        let own = match self.id {
            Some(_) => self.top.join(OWN).join("drafts"),
            None => self.top.join(".drafts"),
        };
        own.join(&self.source)
    }

    fn check(&self) -> Result<()> {
        match &self.id {
            Some(id) => insist(&self.top, id).map(drop),
            None => crate::spool::mount::check("spool", &self.top),
        }
    }
}

/// Where a round goes.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Destination {
    drafts: Drafts,
    shot: Key,
    /// Bytes that the disk must keep free for complete data.
    keep_free: u64,
}

impl Destination {
    /// Returns the shot's folder.
    pub fn make_room(&self, bytes: u64) -> Result<PathBuf> {
        self.drafts.check()?;
        let folder = self.drafts.folder(&self.shot);
        if disk::free_space(&folder)? < bytes.saturating_add(self.keep_free) {
            return Err(ErrorKind::StorageFull).at("make room for drafts in", &self.drafts.top);
        }
        let made = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&folder);
        made.at("make", &folder).map(|()| folder)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    drafts: Drafts,
    shots: Vec<Key>,
}

pub fn keep(args: Args, call: &Call) -> Result<Done> {
    args.drafts.check()?;
    let kept = HashSet::<_>::from_iter(args.shots.iter().map(|shot| ahead::name(shot)));
    let directory = args.drafts.directory();
    for name in disk::names_in(&directory)?
        .iter()
        .filter(|name| !kept.contains(*name))
    {
        call.check()?;
        disk::remove_tree(&directory.join(name))?;
    }
    Ok(Done {})
}
