//! Reveals shots in the stores that have no folder to exchange: the record alone governs `get`.

use std::collections::{BTreeSet, HashMap};

use super::context::{Revealing, Shot};
use crate::error::{Code, Result};
use crate::os::stat::FileKind;
use crate::protocol::Failed;
use crate::store::backend::Storage;
use crate::store::read::{from_s3, verify};
use crate::store::settings::Format;
use crate::store::shots::member::Member;
use crate::store::stored::Held;
use crate::volume::key::Key;
use crate::volume::revision::Revision;

pub fn reveal(revealing: &Revealing, format: Format, shots: &mut [Shot]) -> Result<()> {
    let (mut owners, mut members) = (Vec::new(), Vec::<&Member>::new());
    for (index, shot) in shots.iter().enumerate().filter(|(_, s)| s.goes_on()) {
        let files = shot.record.files.iter();
        members.extend(files.filter(|member| member.file.kind != FileKind::Directory));
        owners.resize(members.len(), index);
    }
    let wanted = members.iter().map(|m| (&m.file, m.volume.as_deref()));
    let brought = revealing.receipts.entries(wanted)?;

    // Two shots may have the same ids, so these go by their indexes.
    let (mut held, mut reasons) = (Vec::new(), HashMap::new());
    for (id, (member, brought)) in (0..).zip(members.iter().zip(brought)) {
        let file = Revision {
            id,
            ..member.file.clone()
        };
        match brought.filter(|brought| brought.blake3() == file.blake3) {
            Some(brought) => held.push(brought.held(file, format)),
            None => drop(reasons.insert(id, "no receipt in the store has it")),
        }
    }
    let id_of = |held: &Held| members[held.file.id as usize].file.id;
    let waited = |held: &Held| revealing.waited.contains(&id_of(held));
    let (waited, others): (Vec<_>, Vec<_>) = held.into_iter().partition(waited);
    for id in missing(revealing, format, others)? {
        reasons.insert(id, "it is missing from the store, or has another size");
    }
    for id in damaged(revealing, format, &waited)? {
        reasons.insert(id, "it was lost or damaged while it waited in the store");
    }

    let files = Vec::from_iter(members.iter().map(|m| (m.file.id, m.file.key.clone())));
    for (index, ((id, key), owner)) in (0..).zip(files.into_iter().zip(owners)) {
        let shot = &mut shots[owner];
        if let Some(&reason) = reasons.get(&index) {
            shot.verdict
                .lacking
                .push(Failed::new(id, Code::Missing, reason));
        } else if format == Format::Files {
            let path = Key(revealing.store.backend.path_of(revealing.source, &key));
            shot.escaped.extend((path != key).then_some((key, path)));
        }
    }
    revealing.record(shots)
}

/// The ids of those whose image or object isn't there, or is too short for them.
fn missing(revealing: &Revealing, format: Format, held: Vec<Held>) -> Result<Vec<u64>> {
    let &Revealing { source, check, .. } = revealing;
    let path = |held: &Held| from_s3::path_of(revealing.store, source, held, format);
    let paths = BTreeSet::from_iter(held.iter().map(path));
    let bytes = Vec::from_iter(paths.iter().map(|path| Vec::from(path.as_str())));
    let mut sizes = HashMap::new();
    for (path, found) in paths
        .into_iter()
        .zip(revealing.store.backend.stat(&bytes, check)?)
    {
        let file = found?.filter(|found| found.kind == Some(FileKind::File));
        sizes.insert(path, file.map(|file| file.size));
    }
    let absent = Vec::from_iter(held.into_iter().filter(|held| {
        let (size, file) = (sizes[&*path(held)], &held.file);
        match format {
            Format::Files => size != Some(file.size),
            Format::Volumes => size < Some(file.offset + file.size),
        }
    }));
    Ok(match (revealing.store.backend.storage(), format) {
        // A newer version may have taken their paths already.
        (Storage::S3(_), Format::Files) => damaged(revealing, format, &absent)?,
        _ => absent.iter().map(|held| held.file.id).collect(),
    })
}

/// Reads them, and gives the ids of those whose bytes the store lacks.
fn damaged(revealing: &Revealing, format: Format, held: &[Held]) -> Result<Vec<u64>> {
    let &Revealing {
        store,
        source,
        check,
        call,
        ..
    } = revealing;
    let advance = call.meter(held.iter().map(|held| held.file.size).sum());
    let pay = &|bytes| {
        advance(bytes);
        Ok(())
    };
    let lacking = verify::lacking(store, source, format, held, pay, check)?;
    Ok(lacking.iter().map(|file| file.id).collect())
}
