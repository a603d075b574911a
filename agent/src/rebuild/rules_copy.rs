//! A store's copy of the rules. What is in it is the caller's affair.

use std::fs;

use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::os::disk;
use crate::os::scratch::Scratch;
use crate::protocol::Call;
use crate::store::{OWN, Place, Store};

const PATH: &str = ".shotrelay/rules.json";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReadArgs {
    store: Store,
}

#[derive(Default, Serialize)]
pub struct Found {
    /// None if the store has yet to be made.
    store_id: Option<String>,
    text: Option<String>,
}

pub fn read(ReadArgs { store }: ReadArgs, call: &Call) -> Result<Found> {
    let Some(identity) = store.identity(call)? else {
        return Ok(Found::default());
    };
    let bytes = match &store.place {
        Place::Directory(top) => {
            let path = top.join(PATH);
            disk::if_found(fs::read(&path)).at("read", &path)?
        }
        Place::S3(bucket) => bucket.client(&|| call.check()).read_small(PATH)?,
    };
    Ok(Found {
        store_id: Some(identity.id),
        text: bytes.map(|bytes| String::from_utf8_lossy(&bytes).into()),
    })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WriteArgs {
    store: Store,
    text: String,
}

pub fn write(WriteArgs { store, text }: WriteArgs, call: &Call) -> Result<()> {
    store.known(call)?;
    match &store.place {
        Place::Directory(top) => {
            let (access, scratch) = (store.own_access(call)?, Scratch::new(&top.join(OWN), call)?);
            let draft = scratch.path().join("rules");
            disk::write_dressed(&draft, &top.join(PATH), &[text.as_bytes()], access)
        }
        Place::S3(bucket) => {
            let check = || call.check();
            bucket.client(&check).write_small(PATH, text.as_bytes())
        }
    }
}
