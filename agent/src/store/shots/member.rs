//! One file of a shot's record.

use serde::{Deserialize, Serialize};

use crate::protocol::paths::Name;
use crate::volume::revision::Revision;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Member {
    /// Its offset is 0. The volume's receipt has the real one.
    pub file: Revision,
    /// What brought it to this store.
    pub volume: Option<Name>,
}

/// The members are in the order of their keys.
pub fn find<'a>(members: &'a [Member], key: &[u8]) -> Option<&'a Member> {
    let index = members.binary_search_by(|member| member.file.key[..].cmp(key));
    index.ok().map(|index| &members[index])
}
