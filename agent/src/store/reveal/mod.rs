//! `reveal`: makes versions of shots the ones that a store shows. The record comes last.

pub mod compare;
pub mod context;
pub mod exchange;
pub mod folders;
pub mod record_only;

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use self::context::{Revealing, Verdict};
use super::publish::context::Escaped;
use super::receipts::Receipts;
use super::settings::{Format, Store};
use super::shots::member::Member;
use super::shots::record::Record;
use super::shots::records::Records;
use crate::error::{Error, Result};
use crate::os::stat::FileKind;
use crate::protocol::Call;
use crate::protocol::paths::Name;
use crate::volume::entry::Entry;
use crate::volume::key::Key;
use crate::volume::revision::{Revision, check_distinct};

/// In one call, and so in one shot.
const MAX_FILES: usize = 500_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    store: Store,
    source: Name,
    shots: Vec<Given>,
    #[serde(default)]
    waited: HashSet<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Given {
    folder: Key,
    sequence: u64,
    shot: Option<i64>,
    files: Vec<Entry>,
}

#[derive(Serialize)]
pub struct Revealed {
    shots: Vec<Verdict>,
    escaped: Vec<Escaped>,
}

pub fn reveal(args: Args, call: &Call) -> Result<Revealed> {
    let given = check_shots(args.shots)?;
    let (store, source, check) = (&args.store, &*args.source, &|| call.check());
    let (format, access) = (store.known(call)?.store_format, store.access(call)?);
    store.reach(
        source,
        given.iter().map(|record| record.sequence).max(),
        call,
    )?;
    let receipts = Receipts::lock(store, source, check, call)?;
    let numbers = given.iter().map(|record| record.shot);
    let revealing = Revealing {
        records: Records::of_shots(store, source, numbers, check)?.newest(),
        store,
        source,
        receipts,
        waited: args.waited,
        access,
        check,
        call,
    };
    let mut shots = revealing.compare(given)?;
    match (store.directory(), format) {
        (Some(top), Format::Files) => folders::reveal(&revealing, top, &mut shots)?,
        _ => record_only::reveal(&revealing, format, &mut shots)?,
    }
    let (mut verdicts, mut escaped) = (Vec::new(), BTreeMap::new());
    for shot in shots {
        if shot.goes_on() {
            escaped.extend(shot.escaped);
        }
        verdicts.push(shot.verdict);
    }
    Ok(Revealed {
        shots: verdicts,
        escaped: Escaped::list(escaped),
    })
}

fn check_shots(shots: Vec<Given>) -> Result<Vec<Record>> {
    let count: usize = shots.iter().map(|shot| shot.files.len()).sum();
    if count > MAX_FILES {
        return Err(Error::too_large(format!(
            "{count} files are over the limit of {MAX_FILES} that can appear at once; \
             for a source with shots this large, set layout = \"plain\""
        )));
    }
    let bad = |folder: &Key, flaw| {
        Error::bad_request(format!("bad arguments for reveal: in {folder:?}, {flaw}"))
    };
    let mut folders = Vec::from_iter(shots.iter().map(|shot| &shot.folder));
    folders.sort();
    let nested = |pair: &&[&Key]| pair[0].ends_with(b"/") && pair[1].starts_with(pair[0]);
    if let Some(pair) = folders.windows(2).find(nested) {
        return Err(bad(pair[0], format!("{:?} is another shot", pair[1])));
    }
    let checked = shots.into_iter().map(|shot| {
        let files =
            check_files(&shot.folder, shot.files).map_err(|flaw| bad(&shot.folder, flaw))?;
        Ok(Record {
            folder: shot.folder,
            sequence: shot.sequence,
            shot: shot.shot,
            files,
            lineage: None,
        })
    });
    checked.collect()
}

fn check_files(folder: &Key, mut entries: Vec<Entry>) -> Result<Vec<Member>, String> {
    if !folder.ends_with(b"/") || entries.is_empty() {
        return Err("a shot needs a folder that ends in /, and at least one file".into());
    }
    entries.sort_by(|a, b| a.file.key.cmp(&b.file.key));
    check_distinct(entries.iter().map(|entry| &entry.file))?;
    let members = entries.into_iter().map(|entry| {
        let (file, volume) = (entry.file, entry.volume);
        if let Some(flaw) = file.flaw() {
            return Err(format!("{:?}: {flaw}", file.key));
        }
        if !file.key.starts_with(folder) {
            return Err(format!("{:?} lies outside the folder", file.key));
        }
        let blake3 = match entry.blake3 {
            Some(hash) => hash,
            None if file.kind == FileKind::Directory => file.blake3,
            None => return Err(format!("{:?} needs blake3", file.key)),
        };
        let file = Revision {
            blake3,
            offset: 0,
            ..file
        };
        Ok(Member { file, volume })
    });
    members.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::volume::manifest::tests::revision;

    #[test]
    fn the_limit_counts_the_files_of_all_shots_in_a_call() {
        let shot = |folder: &str, count| Given {
            folder: Key(folder.into()),
            sequence: 1,
            shot: None,
            files: Vec::from_iter((0..count).map(|_| Entry {
                file: revision(b"", 0),
                blake3: None,
                checksum: None,
                volume: None,
                path: None,
                stored_as: None,
                superseded: false,
            })),
        };
        let refusal = check_shots(vec![shot("a/", MAX_FILES), shot("b/", 1)]).err();
        assert!(
            refusal
                .unwrap()
                .message
                .starts_with("500001 files are over the limit")
        );
    }
}
