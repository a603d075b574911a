//! `trial`: holds what `doctor` needs at a site, and removes it even if `doctor` is killed.

use serde::Deserialize;

use super::release;
use crate::error::Result;
use crate::os::disk;
use crate::os::scratch::Scratch;
use crate::protocol::paths::{Absolute, Name};
use crate::protocol::{Call, Done};
use crate::store::layout::OWN;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    spool: Absolute,
    volume: Name,
    store: Option<Absolute>,
}

/// Holds a private directory on the store's file system, or else in the spool, until the call is
/// cancelled. It doesn't create the store.
pub fn trial(args: Args, call: &Call) -> Result<Done> {
    crate::spool::make(&args.spool)?;
    let own = args.store.map(|store| store.join(OWN));
    let parent = own
        .as_deref()
        .map_or(args.spool.as_ref(), disk::nearest_existing);
    let scratch = Scratch::without_sweeping(parent, call)?;
    call.event(&serde_json::json!({ "path": scratch.path() }));
    let stopped = call.wait_for(|| Ok(None));
    release::remove(&args.spool.join(&args.volume), &Call::detached()).and(stopped)
}
