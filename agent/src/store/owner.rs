//! A store belongs to one catalog, and remembers how far that had come.
//!
//! The catalog compares the sequences with its own, to learn whether it has lost something.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::identity::Identity;
use super::layout::OWN;
use super::receipts::Receipts;
use super::settings::Store;
use crate::error::Result;
use crate::protocol::Call;

pub type Sequences = BTreeMap<String, u64>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    store: Store,
    catalog: String,
    /// What to raise its sequences to.
    #[serde(default)]
    sequences: Sequences,
    /// The site's new name.
    site: Option<String>,
}

/// `claim`: gives the store to a catalog, and returns its sequences.
pub fn claim(args: Args, call: &Call) -> Result<Sequences> {
    let identity = args.store.amend(call, |identity| {
        identity.catalog = Some(args.catalog.clone());
        if let Some(site) = &args.site {
            identity.site.clone_from(site);
        }
        for (source, &sequence) in &args.sequences {
            raise(&mut identity.sequences, source, sequence);
        }
    });
    identity.map(|identity| identity.sequences)
}

impl Store {
    /// Until a catalog has claimed the store, only its receipts tell.
    pub fn sequences(&self, identity: &Identity, call: &Call) -> Result<Sequences> {
        let mut sequences = identity.sequences.clone();
        if identity.catalog.is_some() {
            return Ok(sequences);
        }

        for folder in self.names(&format!("{OWN}/receipts/"), call)? {
            if let Some(source) = String::from_utf8_lossy(&folder).strip_suffix('/') {
                let highest = Receipts::list(self, source, &|| call.check())?.highest();
                raise(&mut sequences, source, highest);
            }
        }
        Ok(sequences)
    }

    /// Call it before anything of this sequence can change what the store shows.
    pub fn reach(&self, source: &str, sequence: Option<u64>, call: &Call) -> Result<()> {
        let (Some(catalog), Some(sequence)) = (&self.catalog, sequence) else {
            return Ok(());
        };
        let known = self.known(call)?;
        if known.catalog.is_none() || known.sequences.get(source) < Some(&sequence) {
            self.amend(call, |identity| {
                identity.catalog = Some(catalog.clone());
                raise(&mut identity.sequences, source, sequence);
            })?;
        }
        Ok(())
    }

    pub fn amend(&self, call: &Call, change: impl Fn(&mut Identity)) -> Result<Identity> {
        let known = self.known(call)?;
        self.update_identity(call, |found| {
            let mut identity = found.unwrap_or(known.clone());
            identity.sequences = self.sequences(&identity, call)?;
            change(&mut identity);
            Ok(identity)
        })
    }
}

pub fn raise(sequences: &mut Sequences, source: &str, sequence: u64) {
    let highest = sequences.entry(source.into()).or_default();
    *highest = sequence.max(*highest);
}
