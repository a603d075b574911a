//! `audit_list`: streams what a store has of one source, and reads none of it.

use serde::{Deserialize, Serialize};

use super::reader::Reader;
use super::{receipt, superseded};
use crate::error::Result;
use crate::os::stat::FileKind;
use crate::protocol::paths::Name;
use crate::protocol::{Call, Done};
use crate::store::backend::Listed;
use crate::store::settings::{Format, Store};
use crate::volume::key::Key;

const BATCH: usize = 2000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    store: Store,
    /// None for the entries at the store's top.
    source: Option<Name>,
    /// Lists what the source has in `superseded/` instead.
    #[serde(default)]
    superseded: bool,
}

#[derive(Default, Serialize)]
struct Batch {
    /// A path, the key that belongs there if any does, the kind and the size.
    files: Vec<(Key, Option<Key>, Option<FileKind>, u64)>,
    /// A name and its volume.
    receipts: Vec<(String, String)>,
}

pub fn list(args: Args, call: &Call) -> Result<Done> {
    let format = args.store.existing(call)?.store_format;
    let reader = Reader::new(&args.store, None, call)?;
    let (mut batch, deep) = (Batch::default(), args.source.is_some());
    let directory = args.source.as_ref().map(|source| match args.superseded {
        true => superseded::directory(source),
        false => format!("{source}/"),
    });
    let mut found = |Listed { path, kind, size }: Listed| {
        if !deep && belongs_at_top(path) {
            return Ok(());
        }
        let key = (format == Format::Files && deep).then(|| match args.superseded {
            true => superseded::key_of(&reader, path),
            false => reader.store.backend.key_of(path),
        });
        batch
            .files
            .push((Key(path.into()), key.flatten(), kind, size));
        if batch.files.len() == BATCH {
            call.event(&std::mem::take(&mut batch));
        }
        Ok(())
    };
    reader.list(&directory.unwrap_or_default(), deep, &mut found)?;
    call.event(&batch);
    if let Some(source) = args.source.as_ref().filter(|_| !args.superseded) {
        for names in receipt::names(&reader, source)?.chunks(BATCH) {
            let receipts = names.iter().map(|n| (n.text.clone(), n.volume.clone()));
            call.event(&Batch {
                receipts: receipts.collect(),
                ..Batch::default()
            });
        }
    }
    // A disk that was unmounted meanwhile must not be mistaken for an empty one.
    args.store.existing(call).map(|_| Done {})
}

/// The store's own directory, and what file systems keep at their top.
pub fn belongs_at_top(name: &[u8]) -> bool {
    name == b"lost+found/" || (name.starts_with(b".") && name.ends_with(b"/"))
}
