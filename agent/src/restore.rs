//! `look` and `restore`: put the files that a directory source lacks back. Nothing is replaced.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;

use blake3::Hash;
use rustix::fs::{
    AtFlags, CWD, Mode, OFlags, fchmod, futimens, mkdirat, statat, symlinkat, syncfs, utimensat,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Outcome, Result};
use crate::os::beneath::Beneath;
use crate::os::scratch::Scratch;
use crate::os::stat::{FileKind, kind_of, token};
use crate::os::{disk, durable, parallel};
use crate::protocol::paths::{Absolute, Name};
use crate::protocol::{Call, Failed};
use crate::source::open_root;
use crate::spool::{Slot, mount};
use crate::store::damage::for_one;
use crate::store::publish::order::{Order, Ordered};
use crate::transit::draft::numbered;
use crate::volume::hex_hash;
use crate::volume::key::Key;
use crate::volume::revision::{Revision, timestamps};

/// The data waits here until it is checked. Scans leave this name out.
const WAITING: &str = ".shotrelay-restoring";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LookArgs {
    root: Absolute,
    keys: Vec<Key>,
    /// Makes a root that is missing, with this mode.
    create: Option<u32>,
}

#[derive(Serialize)]
pub struct Looked {
    /// For each key, the bytes of its holes. None if nothing has its name.
    holes: Vec<Option<u64>>,
}

pub fn look(args: LookArgs, call: &Call) -> Result<Looked> {
    mount::check("source", &args.root)?;
    if let Some(mode) = args.create.filter(|_| !args.root.exists()) {
        make_folder(CWD, args.root.as_os_str().as_bytes(), mode).at("make", &args.root)?;
    }
    if !args.root.exists() {
        return Ok(Looked {
            holes: vec![None; args.keys.len()],
        });
    }
    let root = open_root(&args.root)?;
    let holes = parallel::map_runs(
        &args.keys,
        || (),
        |(), key| {
            call.check()?;
            match statat(&root, &key[..], AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
                Err(error) => Err(error).context(|| format!("look for {key:?}")),
                Ok(stat) => Ok(Some(
                    (stat.st_size as u64).saturating_sub(512 * stat.st_blocks as u64),
                )),
            }
        },
    )?;
    Ok(Looked { holes })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    slot: Slot,
    #[serde(with = "hex_hash")]
    manifest_hash: Hash,
    layout_hash: Option<String>,
    root: Absolute,
    source: Name,
    campaign: Option<Key>,
    files: Vec<Ordered>,
    /// All those above the files, in order, each with the mode that it gets if it is missing.
    folders: Vec<(Key, u32)>,
}

#[derive(Default, Serialize)]
pub struct Restored {
    /// Each id with its new token. One that is in neither list has appeared meanwhile.
    tokens: Vec<(u64, String)>,
    failed: Vec<Failed>,
}

pub fn restore(args: Args, call: &Call) -> Result<Restored> {
    mount::check("source", &args.root)?;
    let (root, claim) = (open_root(&args.root)?, args.slot.claim(call)?);
    let order = Order {
        manifest_hash: &args.manifest_hash,
        layout_hash: args.layout_hash.as_deref(),
        volume: (&args.slot.volume, &args.source, &args.campaign),
        files: &args.files,
    };
    let (arrived, check) = (order.open(&claim)?, &|| claim.check());
    let files = &arrived.manifest.files;

    // The deepest folder above them all is most likely on their file system.
    let (mut into, mut common) = (Beneath::new(&root), &b""[..]);
    for (folder, mode) in &args.folders {
        let path = folder.strip_suffix(b"/").unwrap_or(folder);
        let made = into
            .parent(path)
            .and_then(|(parent, name)| make_folder(parent, name, *mode));
        let is_folder = into.stat(path).ok().flatten().as_ref().and_then(kind_of);
        let is_inside = |file: &Revision| file.key.starts_with(folder) && file.key != *folder;
        if made.is_ok() && is_folder == Some(FileKind::Directory) && files.iter().all(is_inside) {
            common = path;
        }
    }
    let waiting = args.root.join(OsStr::from_bytes(common)).join(WAITING);
    disk::make_private(&waiting)?;
    let restored = (|| {
        let work = Scratch::new(&waiting, call)?;
        let data = arrived.bring((work.path(), work.path()), false, check, call)?;
        let from = &disk::open(work.path())?;
        let prepared = files
            .iter()
            .zip(data.files)
            .map(|(file, index)| match index {
                Ok(index) => for_one(file, prepare(from, numbered(index), file)).map(flatten),
                Err(error) => Ok(Err(error)),
            });
        let prepared = prepared.collect::<Result<Vec<_>>>()?;
        syncfs(from).at("sync", &waiting)?;
        let mut restored = Restored::default();
        for (file, name) in files.iter().zip(prepared) {
            check()?;
            let placed = match name {
                Ok(name) => for_one(file, place(from, &name, &mut into, file))?,
                Err(error) => Err(error),
            };
            match placed {
                Ok(token) => restored.tokens.extend(token.map(|token| (file.id, token))),
                Err(error) => restored.failed.push(Failed::of(file.id, error)),
            }
        }
        syncfs(from).at("sync", &waiting).map(|()| restored)
    })();
    // Another volume may still be using it.
    let _ = fs::remove_dir(&waiting);
    restored.map_err(|error: Error| error.on_disk(&args.root))
}

fn flatten<T>(outcome: Outcome<Outcome<T>>) -> Outcome<T> {
    outcome.and_then(|inner| inner)
}

fn make_folder(parent: impl std::os::fd::AsFd, name: &[u8], mode: u32) -> rustix::io::Result<()> {
    match mkdirat(&parent, name, Mode::RWXU) {
        Err(Errno::EXIST) => return Ok(()),
        made => made?,
    }
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let made = rustix::fs::openat(&parent, name, flags, Mode::empty())?;
    let inherited = rustix::fs::fstat(&made)?.st_mode & 0o2000;
    fchmod(made, Mode::from_raw_mode(inherited | mode & 0o777))
}

/// Gives the data its kind, mode and time. Returns its name in `folder`.
fn prepare(folder: &File, data: String, file: &Revision) -> io::Result<Outcome<String>> {
    if file.kind == FileKind::Directory {
        return Ok(Ok(data));
    }
    let mut flags = OFlags::RDONLY;
    flags.set(OFlags::CREATE, file.size == 0);
    let mut opened = Beneath::new(folder).open(data.as_bytes(), flags)?;
    if opened.metadata()?.len() != file.size {
        return Ok(Err(Error::damaged("it has changed on this site's disk")));
    }
    if file.kind == FileKind::Symlink {
        let (mut target, link) = (Vec::new(), data + ".link");
        opened.read_to_end(&mut target)?;
        symlinkat(target, folder, &link)?;
        utimensat(folder, &link, &timestamps(file), AtFlags::SYMLINK_NOFOLLOW)?;
        return Ok(Ok(link));
    }
    fchmod(&opened, Mode::from_raw_mode(file.mode & 0o777))?;
    futimens(&opened, &timestamps(file))?;
    durable::finish(opened).map(|()| Ok(data))
}

/// Returns the file's token, or None if another file has its name.
fn place(
    from: &File,
    name: &str,
    into: &mut Beneath,
    file: &Revision,
) -> io::Result<Option<String>> {
    let (parent, new_name) = into.parent(file.key.strip_suffix(b"/").unwrap_or(&file.key))?;
    if file.kind == FileKind::Directory {
        utimensat(
            parent,
            new_name,
            &timestamps(file),
            AtFlags::SYMLINK_NOFOLLOW,
        )?;
    } else {
        match durable::rename_new(from, name, parent, new_name) {
            Err(Errno::EXIST) => return Ok(None),
            renamed => renamed?,
        }
    }
    Ok(Some(token(&statat(
        parent,
        new_name,
        AtFlags::SYMLINK_NOFOLLOW,
    )?)))
}
