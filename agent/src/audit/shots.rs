//! `audit_shots`: checks the records that say which version of a shot the store shows.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::protocol::Call;
use crate::protocol::paths::Name;
use crate::store::settings::Store;
use crate::store::shots::record::folder_hash;
use crate::store::shots::records::Records;
use crate::volume::key::Key;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    store: Store,
    source: Name,
    shots: Vec<Shown>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Shown {
    folder: Key,
    shot: Option<i64>,
    /// The store may have gone on to a higher one.
    sequence: u64,
}

/// Indexes into the arguments.
#[derive(Default, Serialize)]
pub struct Found {
    missing: Vec<usize>,
    damaged: Vec<usize>,
}

pub fn shots(args: Args, call: &Call) -> Result<Found> {
    args.store.existing(call)?;
    let (numbers, check) = (args.shots.iter().map(|shown| shown.shot), || call.check());
    let records = Records::of_shots(&args.store, &args.source, numbers, &check)?.newest();
    let read = records.names().zip(records.read(|_| true, |_| Ok(()))?);
    let newest: HashMap<_, _> = read
        .map(|(name, read)| (&name.folder_hash, (name.sequence, read.is_ok())))
        .collect();
    let mut found = Found::default();
    for (index, shown) in args.shots.iter().enumerate() {
        match newest.get(&folder_hash(&shown.folder)) {
            Some(&(sequence, intact)) if sequence >= shown.sequence => {
                found.damaged.extend((!intact).then_some(index));
            }
            _ => found.missing.push(index),
        }
    }
    args.store.existing(call).map(|_| found)
}
