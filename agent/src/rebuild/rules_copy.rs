//! A store's copy of the rules. The agent does not interpret it.

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::os::permissions::EVERYBODY;
use crate::protocol::Call;
use crate::store::backend::OwnFile;
use crate::store::settings::Store;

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
    let bytes = store.backend.read_small(PATH, &|| call.check())?;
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
    let file = OwnFile {
        path: PATH.into(),
        text: text.into(),
        modes: vec![EVERYBODY],
    };
    let (access, check) = (store.own_access(call)?, &|| call.check());
    store.backend.write_own(&file, access, check)
}
