//! `prepare` and `inspect`: a site's directories and programs.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::os::disk::{self, resolve};
use crate::protocol::Call;
use crate::protocol::paths::{Absolute, Name, expand_home};
use crate::spool;
use crate::store::backend::Storage;
use crate::store::identity::Identity;
use crate::store::landing;
use crate::store::layout::OWN;
use crate::store::one_disk;
use crate::store::owner::Sequences;
use crate::store::settings::Store;
use crate::volume::key::Key;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PrepareArgs {
    spool: Absolute,
    store: Option<Store>,
    /// Those whose folders in the store are to be checked.
    #[serde(default)]
    sources: Vec<Name>,
    /// Whether a check may put a test file into the store.
    #[serde(default)]
    try_writing: bool,
}

#[derive(Serialize)]
pub struct Prepared {
    spool: PathBuf,
    spool_free: u64,
    spool_used: u64,
    store: Option<PathBuf>,
    store_id: Option<String>,
    store_catalog: Option<String>,
    store_sequences: Sequences,
    /// The folders at the store's top that have something in them.
    store_folders: Vec<Key>,
    store_free: Option<u64>,
    /// The volumes that have a landing area in the store.
    store_landings: Vec<Name>,
    /// The sources whose folder is not on the store's own file system.
    store_apart: Vec<Name>,
}

pub fn prepare(args: PrepareArgs, call: &Call) -> Result<Prepared> {
    let (mut identity, mut store_path, mut store_free) = (None, None, None);
    let (mut store_sequences, mut store_folders, mut store_landings) = Default::default();
    let mut store_apart = Vec::new();
    // The store comes first: if its disk is unmounted, the spool's may be too.
    if let Some(store) = &args.store {
        store.access(call)?;
        identity = match store.create {
            true => Some(store.make(call)?),
            false => store.identity(call)?,
        };
        if let Some(identity) = &identity {
            store_sequences = store.sequences(identity, call)?;
            store_folders = filled_folders(store, call)?;
        }
        match store.backend.storage() {
            Storage::Directory(path) => {
                store_path = Some(resolve(path));
                store_free = Some(disk::free_space(path)?);
                store_landings = landing::volumes(path).unwrap_or_default();
                store_apart = args.sources;
                store_apart.retain(|source| one_disk::is_apart(path, source, args.try_writing));
            }
            Storage::S3(bucket) => {
                store_path = Some(bucket.to_string().into());
                if args.try_writing {
                    let path = format!("{OWN}/write-test");
                    bucket.client(&|| call.check()).try_writing(&path)?;
                }
            }
        }
    }
    spool::make(&args.spool)?;
    Ok(Prepared {
        spool: resolve(&args.spool),
        spool_free: disk::free_space(&args.spool)?,
        spool_used: used(&args.spool, call)?,
        store: store_path,
        store_catalog: identity
            .as_ref()
            .and_then(|identity| identity.catalog.clone()),
        store_sequences,
        store_folders,
        store_id: identity.map(|identity| identity.id),
        store_free,
        store_landings,
        store_apart,
    })
}

/// An empty one may be the bare mount point of a source's own disk.
fn filled_folders(store: &Store, call: &Call) -> Result<Vec<Key>> {
    let names = store.names("", call)?;
    let folders = names.iter().filter_map(|name| name.strip_suffix(b"/"));
    let filled = folders.filter(|name| {
        store.directory().is_none_or(|top| {
            fs::read_dir(top.join(OsStr::from_bytes(name)))
                .is_ok_and(|mut entries| entries.next().is_some())
        })
    });
    Ok(filled.map(|name| Key(name.into())).collect())
}

/// The space that files take below `top`. Other calls remove files meanwhile, which is no error.
fn used(top: &Path, call: &Call) -> Result<u64> {
    let (mut bytes, mut directories) = (0, vec![top.to_owned()]);
    while let Some(directory) = directories.pop() {
        call.check()?;
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            match entry.metadata() {
                Ok(found) if found.is_dir() => directories.push(entry.path()),
                Ok(found) => bytes += found.blocks() * 512,
                Err(_) => {}
            }
        }
    }
    Ok(bytes)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InspectArgs {
    #[serde(default)]
    paths: Vec<Absolute>,
    #[serde(default)]
    programs: Vec<String>,
}

#[derive(Serialize)]
pub struct Inspected {
    paths: Vec<PathReport>,
    programs: BTreeMap<String, Option<PathBuf>>,
}

#[derive(Serialize)]
struct PathReport {
    path: PathBuf,
    exists: bool,
    is_dir: bool,
    readable: bool,
    writable: bool,
    free: u64,
    store_id: Option<String>,
}

pub fn inspect(args: InspectArgs, _: &Call) -> Result<Inspected> {
    Ok(Inspected {
        paths: args.paths.iter().map(|path| report(path)).collect(),
        programs: args
            .programs
            .into_iter()
            .map(|name| (name.clone(), find(&name)))
            .collect(),
    })
}

fn report(path: &Path) -> PathReport {
    let allows = |path: &Path, wish| {
        access(
            path,
            if path.is_dir() {
                wish | Access::EXEC_OK
            } else {
                wish
            },
        )
        .is_ok()
    };
    let existing = disk::nearest_existing(path);
    PathReport {
        path: resolve(path),
        exists: path.exists(),
        is_dir: path.is_dir(),
        readable: allows(path, Access::READ_OK),
        writable: (existing == path || existing.is_dir()) && allows(existing, Access::WRITE_OK),
        free: disk::free_space(path).unwrap_or(0),
        store_id: Identity::read(path)
            .ok()
            .flatten()
            .map(|identity| identity.id),
    }
}

fn find(program: &str) -> Option<PathBuf> {
    let runs = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    if program.contains('/') {
        return Some(expand_home(program)).filter(runs);
    }
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|path| path.join(program))
        .find(runs)
}
