//! `remove_superseded`: deletes files in `superseded/`.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::folders::remove_empty;
use crate::audit::superseded::directory;
use crate::error::{Error, Result};
use crate::protocol::Call;
use crate::protocol::paths::Name;
use crate::source::lookup::has_dots;
use crate::store::backend::collect;
use crate::store::receipts::Receipts;
use crate::store::settings::Store;
use crate::store::stored::hash_of;
use crate::volume::key::Key;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    store: Store,
    source: Name,
    /// By their paths below `superseded/<source>/`. If hashes are given, a file needs one of them.
    files: Vec<(Key, Option<HashSet<String>>)>,
    /// In seconds since 1970. A file stays if anything about it has changed since then.
    before: Option<i64>,
    #[serde(default)]
    dry_run: bool,
}

#[derive(Serialize)]
pub struct Removed {
    /// Indexes of `files`.
    removed: Vec<usize>,
}

pub fn remove(args: Args, call: &Call) -> Result<Removed> {
    let (store, check, top) = (&args.store, &|| call.check(), directory(&args.source));
    if let Some((path, _)) = args.files.iter().find(|(path, _)| has_dots(path)) {
        return Err(Error::bad_request(format!(
            "{path:?} is no path in superseded/"
        )));
    }
    store.known(call)?;
    let paths = |indexes: &[usize]| {
        let path = |&at: &usize| [top.as_bytes(), &args.files[at].0].concat();
        Vec::from_iter(indexes.iter().map(path))
    };
    let mut removed = Vec::from_iter(0..args.files.len());
    if let Some(before) = args.before {
        let mut looks = store.backend.stat(&paths(&removed), check)?.into_iter();
        removed.retain(|_| matches!(looks.next(), Some(Ok(Some(look))) if look.ctime.0 < before));
    }
    let doubtful = Vec::from_iter(removed.extract_if(.., |at| args.files[*at].1.is_some()));
    let hashes = collect(doubtful.len(), |keep| {
        store
            .backend
            .read(&paths(&doubtful), check, &|index, _, bytes| {
                hash_of(bytes, check).map(|hash| keep(index, hash.to_string()))
            })
    })?;
    let matching = doubtful.into_iter().zip(hashes).filter(|(at, hash)| {
        let wanted = args.files[*at].1.iter().flatten();
        wanted
            .into_iter()
            .any(|wanted| hash.as_ref().ok() == Some(wanted))
    });
    removed.extend(matching.map(|(at, _)| at));
    if !args.dry_run {
        let _lock = Receipts::lock(store, &args.source, check, call)?;
        store.backend.remove(&paths(&removed), check)?;
        remove_empty(store, &top, &paths(&removed), &HashSet::new())?;
    }
    store.known(call).map(|_| Removed { removed })
}
