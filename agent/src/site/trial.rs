//! `trial`: a private, temporary directory on a store's file system, for `doctor`.

use serde::Deserialize;

use crate::error::Result;
use crate::os::disk;
use crate::os::scratch::Scratch;
use crate::protocol::paths::Absolute;
use crate::protocol::{Call, Done};
use crate::store::layout::OWN;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    store: Absolute,
}

/// Holds the directory until the call is cancelled. It doesn't create the store.
pub fn trial(args: Args, call: &Call) -> Result<Done> {
    let scratch = Scratch::without_sweeping(disk::nearest_existing(&args.store.join(OWN)), call)?;
    call.event(&serde_json::json!({ "path": scratch.path() }));
    call.wait_for(|| Ok(None))
}
