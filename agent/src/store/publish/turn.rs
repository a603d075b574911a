//! Keeps a node that was frozen, and has lost the catalog's lock, from replacing a file in S3.
//!
//! A conditional write is not enough, because an ETag comes back with the old bytes. So a publish
//! first takes the turn, and then aborts the unfinished uploads of its files. It replaces a file
//! by an upload in parts, which it completes only if it still has the turn. An earlier publish
//! therefore either sees that it has lost the turn, or has its upload aborted.

use crate::error::Result;
use crate::os::disk;
use crate::s3::bucket::Client;
use crate::s3::errors::changed;
use crate::store::layout::OWN;

pub struct Turn<'a> {
    client: Client<'a>,
    path: String,
    token: String,
}

impl<'a> Turn<'a> {
    /// None at a site with one node, where the agent's own lock is enough.
    pub fn take(client: Client<'a>, source: &str) -> Result<Option<Self>> {
        if !client.bucket.shared {
            return Ok(None);
        }
        let (path, token) = (format!("{OWN}/turns/{source}"), disk::random_id()?);
        client.write_small(&path, token.as_bytes())?;
        Ok(Some(Self {
            client,
            path,
            token,
        }))
    }

    pub fn confirm(&self) -> Result<()> {
        match self.client.read_small(&self.path)? {
            Some(token) if token == self.token.as_bytes() => Ok(()),
            _ => Err(changed(&self.client.url(&self.path))),
        }
    }
}
