//! `records_renumber`: a source changes to a layout with other shot numbers and no shot folders.
//!
//! From then on, its receipts alone say what the store shows.

use std::collections::HashSet;

use serde::Deserialize;

use crate::error::Result;
use crate::protocol::paths::Name;
use crate::protocol::{Call, Done};
use crate::rebuild::amend::revise;
use crate::remove::copies::remove_records;
use crate::store::owner::raise;
use crate::store::receipts::Receipts;
use crate::store::receipts::receipt::Fates;
use crate::store::settings::Store;
use crate::store::shots::records::Records;
use crate::volume::key::Key;
use crate::volume::manifest::Manifest;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    store: Store,
    source: Name,
    /// The volumes that count, each with the keys that the store doesn't show any more.
    volumes: Vec<(Name, HashSet<Key>)>,
    /// The last sequence that may have the old numbers, or 0.
    up_to: u64,
}

pub fn renumber(args: Args, call: &Call) -> Result<Done> {
    let (store, source, check) = (&args.store, &*args.source, &|| call.check());
    let receipts = Receipts::lock(store, source, check, call)?;
    let records = Records::list(store, source, check)?;
    let has_records = records.names().next().is_some();
    for (volume, dropped) in &args.volumes {
        let change = |fates: &mut Fates, manifest: &Manifest| {
            if !has_records && fates.hidden.is_empty() {
                return;
            }
            let dropped = manifest.files.iter().filter(|f| dropped.contains(&f.key));
            let held = dropped.filter(|file| fates.failed.binary_search(&file.id).is_err());
            fates.late.extend(held.map(|file| file.id));
            fates.late.sort_unstable();
            fates.late.dedup();
            fates.hidden.clear();
        };
        revise(store, &receipts, (source, volume), change, call)?;
    }
    // Only now, so that a reader finds every file at every moment.
    remove_records(store, source, &records, |_| true, check)?;
    if args.up_to > 0 {
        store.amend(call, |identity| {
            raise(&mut identity.renumbered, source, args.up_to);
        })?;
    }
    Ok(Done {})
}
