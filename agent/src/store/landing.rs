//! Landing areas, where a volume's data arrives in a store's own folder, out of sight.
//!
//! `publish` gives the files their names with hard links. So the area stays whole until its volume
//! is released, and a relay can still pass the volume on from there.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::identity::Identity;
use super::layout::OWN;
use super::settings::Format;
use crate::error::{Code, Error, Result};
use crate::os::disk;
use crate::protocol::paths::{Absolute, Name};
use crate::transit::inlet::Wish;
use crate::transit::layout::Place;

const PREFIX: &str = ".landing-";

/// A store in a directory, as the place for a volume's data.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Landing {
    store: Absolute,
    id: String,
    /// The spool takes the volume if the store can't.
    fits_spool: bool,
}

pub fn wish(landing: Option<&Landing>, volume: &Name) -> Wish {
    Wish {
        place: landing.map_or(Ok(Place::Spool), |landing| landing.place(volume)),
        fits_spool: landing.is_none_or(|landing| landing.fits_spool),
    }
}

impl Landing {
    fn place(&self, volume: &Name) -> Result<Place> {
        Ok(Place::Landing {
            is_image: insist(&self.store, &self.id)?.store_format == Format::Volumes,
            directory: area(&self.store, volume),
        })
    }
}

pub fn insist(store: &Path, id: &str) -> Result<Identity> {
    Identity::read(store)?.filter(|found| found.id == id).ok_or_else(|| {
        let message = format!(
            "{} is not the store that the catalog knows: its disk may be unmounted; mount it, or \
             correct the path",
            store.display()
        );
        Error::permanent(Code::StoreMissing, message)
    })
}

pub fn area(store: &Path, volume: &Name) -> PathBuf {
    store.join(OWN).join(format!("{PREFIX}{volume}"))
}

/// The volumes that have a landing area.
pub fn volumes(store: &Path) -> Result<Vec<Name>> {
    let names = disk::names_in(&store.join(OWN))?.into_iter();
    let volume = |name: String| name.strip_prefix(PREFIX)?.to_owned().try_into().ok();
    Ok(names.filter_map(volume).collect())
}
