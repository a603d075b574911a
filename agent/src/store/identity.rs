//! The identity file, which tells a store from the empty mount point of its disk.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::OWN;
use crate::disk;
use crate::error::{Context, Error, Result};
use crate::lock::Transient;
use crate::protocol::Call;

#[derive(Serialize, Deserialize)]
pub struct Identity {
    pub id: String,
    pub site: String,
}

fn path(store: &Path) -> PathBuf {
    store.join(OWN).join("identity.json")
}

impl Identity {
    pub fn read(store: &Path) -> Result<Option<Self>> {
        let path = path(store);
        let text = disk::if_found(fs::read(&path)).at("read", &path)?;
        text.map(|text| serde_json::from_slice(&text))
            .transpose()
            .map_err(|error| {
                Error::permanent(format!(
                    "{} is not valid ({error}); restore it",
                    path.display()
                ))
            })
    }

    /// As `read`, refusing the store of another site.
    pub fn of_site(store: &Path, site: &str) -> Result<Option<Self>> {
        match Self::read(store)? {
            Some(found) if found.site != site => Err(Error::permanent(format!(
                "{} is the store of the site {}, not of {site}; give each site its own store",
                store.display(),
                found.site
            ))),
            found => Ok(found),
        }
    }

    /// Fails unless `store` is the very store that the catalog knows.
    pub fn check(store: &Path, site: &str, id: &str) -> Result<Self> {
        let flaw = match Self::of_site(store, site)? {
            Some(found) if found.id == id => return Ok(found),
            Some(found) => format!("has the identity {} and not {id}", found.id),
            None => "has no identity file".into(),
        };
        Err(Error::permanent(format!(
            "the store {} {flaw}: its disk may be unmounted; mount it, or correct the path",
            store.display()
        )))
    }

    /// Makes the store, unless it has an identity already.
    pub fn create(store: &Path, site: &str, call: &Call) -> Result<Self> {
        if let Some(found) = Self::of_site(store, site)? {
            return Ok(found);
        }
        let (own, path) = (store.join(OWN), path(store));
        fs::create_dir_all(&own).at("make", &own)?;
        let _turn = Transient::wait(&path.with_extension("lock"), call)?;
        if let Some(found) = Self::of_site(store, site)? {
            return Ok(found);
        }
        let identity = Self {
            id: disk::random_id()?,
            site: site.into(),
        };
        let text = serde_json::to_vec(&identity).at("write", &path)?;
        disk::write_whole(&path.with_extension("part"), &path, &[&text, b"\n"])?;
        // The directories above it may be new too.
        fs::File::open(store)
            .and_then(|store| Ok(rustix::fs::syncfs(store)?))
            .at("sync", store)?;
        Ok(identity)
    }
}
