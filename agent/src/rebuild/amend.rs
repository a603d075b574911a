//! `records_amend`: a volume's receipts get the evidence that the catalog has for its files now.

use std::collections::HashMap;

use serde::Deserialize;

use crate::audit::reader::Reader;
use crate::audit::receipt::{self, Intact};
use crate::error::Result;
use crate::protocol::paths::Name;
use crate::protocol::{Call, Done};
use crate::store::layout::receipts_directory;
use crate::store::receipts::Receipts;
use crate::store::receipts::excerpts::closed_since;
use crate::store::settings::Store;
use crate::volume::checksum::Evidence;
use crate::volume::key::Key;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    store: Store,
    source: Name,
    volume: Name,
    /// By key, since a catalog that was rebuilt has other ids.
    evidence: Vec<(Key, Evidence)>,
}

pub fn amend(args: Args, call: &Call) -> Result<Done> {
    let (store, check) = (&args.store, &|| call.check());
    let receipts = Receipts::lock(store, &args.source, check, call)?;
    let (access, reader) = (store.access(call)?, Reader::new(store, None, call)?);
    let evidence = HashMap::<_, _>::from_iter(args.evidence);
    let own = receipts.names().filter(|name| name.volume == *args.volume);
    let own = Vec::from_iter(own.map(|name| name.text.as_str()));
    for (name, found) in own.iter().zip(receipt::read(&reader, &args.source, &own)?) {
        // The audit reports a damaged one, and its repair writes it from the catalog.
        let Ok(Intact {
            mut summary,
            sealed,
        }) = found
        else {
            continue;
        };
        let files = sealed.manifest.files.iter();
        let adopted = Vec::from_iter(files.filter_map(|f| Some((f.id, *evidence.get(&f.key)?))));
        if adopted == summary.fates.adopted {
            continue;
        }
        summary.fates.adopted = adopted;
        let mut modes = Vec::from_iter(sealed.manifest.files.iter().map(|file| file.mode));
        if let Some(top) = store.directory() {
            let path = receipts_directory(&args.source) + name;
            let closed = closed_since(top, &path, &sealed.manifest, access)?;
            (modes.iter_mut().zip(closed)).for_each(|(mode, closed)| *mode &= !closed);
        }
        let sealed = (&sealed.manifest, &sealed.text[..]);
        receipts.put(name, &summary, sealed, modes, access)?;
    }
    Ok(Done {})
}
