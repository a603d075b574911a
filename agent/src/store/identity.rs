//! The identity file, which tells a store from the empty mount point of its disk.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::settings::{Format, Store};
use crate::error::{Code, Context, Error, Result};
use crate::os::disk;
use crate::os::lock::Transient;
use crate::protocol::{Call, Check};
use crate::volume::format::check_format;

pub const PATH: &str = ".shotrelay/identity.json";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub id: String,
    pub site: String,
    #[serde(default)]
    pub store_format: Format,
    /// The id of the catalog that it belongs to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub catalog: Option<String>,
    /// For each source, the highest sequence that a catalog has brought here.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sequences: BTreeMap<String, u64>,
    /// For each source whose layout has changed, the last sequence that has the old shot numbers.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub renumbered: BTreeMap<String, u64>,
}

impl Identity {
    pub fn read(store: &Path) -> Result<Option<Self>> {
        let text = disk::read(&store.join(PATH))?;
        text.map(|text| Self::parse(&text, store.display()))
            .transpose()
    }

    fn parse(text: &[u8], store: impl std::fmt::Display) -> Result<Self> {
        // A later version says so here before it writes what this one wouldn't even list.
        check_format(text, format_args!("the store {store}"))?;
        serde_json::from_slice(text).map_err(|error| {
            Error::permanent(
                Code::WrongStore,
                format!("{store}/{PATH} is not valid ({error}); restore it"),
            )
        })
    }
}

impl Store {
    /// Fails unless this is the store that was described. None if that is yet to be made.
    pub fn identity(&self, call: &Call) -> Result<Option<Identity>> {
        let text = self.backend.read_small(PATH, &|| call.check())?;
        self.insist(text.map(|text| Identity::parse(&text, self)).transpose()?)
    }

    fn insist(&self, found: Option<Identity>) -> Result<Option<Identity>> {
        let advice = match self.in_s3() {
            false => "its disk may be unmounted; mount it, or correct the path",
            true => "it may be another bucket or server; correct the url or the endpoint",
        };
        let refuse = |code, message: String| Err(Error::permanent(code, message));
        let Some(found) = found else {
            let message = format!("the store {self} has no identity file: {advice}");
            return self
                .id
                .as_ref()
                .map_or(Ok(None), |_| refuse(Code::StoreMissing, message));
        };
        if let Some(site) = self.site.as_ref().filter(|site| **site != found.site) {
            let other = &found.site;
            let message = format!(
                "{self} is the store of the site {other}, not of {site}; give each site its own store"
            );
            return refuse(Code::WrongStore, message);
        }
        if let Some(id) = self.id.as_ref().filter(|id| **id != found.id) {
            let other = &found.id;
            let message =
                format!("the store {self} has the identity {other} and not {id}: {advice}");
            return refuse(Code::StoreReplaced, message);
        }
        if let Some(format) = self.format.filter(|format| *format != found.store_format) {
            let message = format!(
                "the store {self} holds {0} and can't change to {format}; set store_format = \
                 \"{0}\" again, or add another site with a store of its own",
                found.store_format
            );
            return refuse(Code::WrongStore, message);
        }
        if found.catalog.is_some() && self.catalog.is_some() && found.catalog != self.catalog {
            let message = format!(
                "the store {self} belongs to another catalog; check state_dir and catalog. \
                 If this one is to take the other's place, run `shotrelay catalog rebuild`"
            );
            return refuse(Code::OtherCatalog, message);
        }
        Ok(Some(found))
    }

    /// For reading: any store that fits the description will do.
    pub fn existing(&self, call: &Call) -> Result<Identity> {
        self.identity(call)?.ok_or_else(|| {
            Error::permanent(
                Code::StoreMissing,
                format!("{self} is not a store, or is empty: it has no {PATH}; correct the path"),
            )
        })
    }

    /// For writing: it must be exactly the store that the catalog knows.
    pub fn known(&self, call: &Call) -> Result<Identity> {
        if self.id.is_none() {
            return Err(Error::bad_request(format!(
                "nothing is written into {self} without its id; prepare the store first"
            )));
        }
        self.existing(call)
    }

    /// Makes the store, unless it has an identity already.
    pub fn make(&self, call: &Call) -> Result<Identity> {
        if let Some(found) = self.identity(call)? {
            // Its maker may have been killed before it freed the lock.
            let lock = self.backend.lock_path("identity")?;
            if lock.exists() {
                drop(Transient::attempt(&lock));
            }
            return Ok(found);
        }
        let (access, site) = (self.own_access(call)?, self.site.clone());
        let identity = Identity {
            id: disk::random_id()?,
            site: site.ok_or_else(|| Error::bad_request("a new store needs a site; name it"))?,
            store_format: self.format.unwrap_or_default(),
            catalog: self.catalog.clone(),
            sequences: BTreeMap::new(),
            renumbered: BTreeMap::new(),
        };
        self.backend.create(access)?;
        self.update_identity(call, |found| Ok(found.unwrap_or(identity.clone())))
    }

    /// Loses no other writer's change. For that, `change` may be called more than once.
    pub(super) fn update_identity(
        &self,
        call: &Call,
        change: impl Fn(Option<Identity>) -> Result<Identity>,
    ) -> Result<Identity> {
        let (check, mut last) = (&|| call.check(), None);
        let _lock = self.lock("identity", check)?;
        let mut rewrite = |text: Option<&[u8]>| {
            let old = self.insist(text.map(|text| Identity::parse(text, self)).transpose()?)?;
            let new = last.insert(change(old.clone())?);
            let text = serde_json::to_vec(new).context(|| "write an identity")?;
            Ok((old.as_ref() != Some(new)).then(|| [&text[..], b"\n"].concat()))
        };
        self.backend
            .update(PATH, self.own_access(call)?, check, &mut rewrite)?;
        last.map_or_else(|| self.existing(call), Ok)
    }

    pub(super) fn lock(&self, name: &str, check: Check) -> Result<Transient> {
        let path = self.backend.lock_path(name)?;
        Call::detached().wait_for(|| check().and_then(|()| Transient::attempt(&path)))
    }
}
