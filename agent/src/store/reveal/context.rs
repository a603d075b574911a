//! What both ways of revealing share: their inputs, and the state of each shot.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::Serialize;

use crate::error::{Error, Result};
use crate::os::permissions::Access;
use crate::protocol::{Call, Check, Failed};
use crate::store::receipts::Receipts;
use crate::store::settings::Store;
use crate::store::shots::record::Record;
use crate::store::shots::records::Records;
use crate::volume::key::Key;

/// What every kind of store needs to reveal shots. It holds the source's lock.
pub struct Revealing<'a> {
    pub store: &'a Store,
    pub source: &'a str,
    pub receipts: Receipts<'a>,
    pub records: Records<'a>,
    /// The ids of the revisions that may have rotted while they were hidden, where no audit looks.
    pub waited: HashSet<u64>,
    pub access: Access,
    pub check: Check<'a>,
    pub call: &'a Call,
}

impl Revealing<'_> {
    /// Writes the records of the shots that have come this far.
    pub fn record(&self, shots: &[Shot]) -> Result<()> {
        let changed = |shot: &&Shot| shot.goes_on() && shot.previous.as_ref() != Some(&shot.record);
        let new = shots.iter().filter(changed);
        let records = Vec::from_iter(new.map(|shot| (&shot.record, shot.previous.as_ref())));
        self.records.write(&records, self.access)
    }

    /// Pairs each version with what the store has recorded of its folder.
    pub fn compare(&self, given: Vec<Record>) -> Result<Vec<Shot>> {
        let names = self.records.names();
        let newest = HashMap::<_, _>::from_iter(names.map(|n| (&n.folder_hash, n.sequence)));
        let wanted = given.iter().map(|r| (r.name().folder_hash, r.sequence));
        let wanted = HashMap::<_, _>::from_iter(wanted);
        let read = self.records.read(
            |name| wanted.get(&name.folder_hash) >= Some(&name.sequence),
            |record| Ok((record.folder.clone(), record)),
        )?;
        let mut previous = HashMap::<_, _>::from_iter(read.into_iter().flatten());
        let shots = given.into_iter().map(|record| Shot {
            verdict: Verdict {
                stale: newest.get(&record.name().folder_hash) > Some(&record.sequence),
                ..Verdict::default()
            },
            previous: previous.remove(&record.folder),
            record,
            escaped: BTreeMap::new(),
        });
        Ok(shots.collect())
    }
}

pub struct Shot {
    pub record: Record,
    /// The folder's newest record so far, unless that is damaged.
    pub previous: Option<Record>,
    pub verdict: Verdict,
    /// The keys whose paths differ from them.
    pub escaped: BTreeMap<Key, Key>,
}

impl Shot {
    /// Whether nothing has stopped it so far.
    pub fn goes_on(&self) -> bool {
        let verdict = &self.verdict;
        verdict.lacking.is_empty() && !verdict.stale && verdict.failed.is_none()
    }
}

#[derive(Default, Serialize)]
pub struct Verdict {
    pub lacking: Vec<Failed>,
    pub stale: bool,
    pub failed: Option<Error>,
}
