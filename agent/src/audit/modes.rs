//! `audit_modes`: finds what is more open than its source, and closes it. No data moves.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{OFlags, Stat, syncfs};
use serde::{Deserialize, Serialize};

use super::files::below;
use super::image;
use crate::error::{Context, Error, Result};
use crate::os::beneath::Beneath;
use crate::os::permissions::{Access, readers_of_all};
use crate::os::stat::{FileKind, kind_of, mtime_ns};
use crate::os::{disk, parallel};
use crate::protocol::paths::Name;
use crate::protocol::{Call, Check};
use crate::store::damage::obstructed;
use crate::store::layout::{OWN, receipts_directory, shots_directory};
use crate::store::receipts::{Receipts, excerpts};
use crate::store::settings::{Format, Store};
use crate::store::shots::assembly;
use crate::store::shots::record::folder_hash;
use crate::store::shots::records::Records;
use crate::volume::key::Key;
use crate::volume::names;
use crate::volume::revision::Revision;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    store: Store,
    source: Name,
    action: Action,
    /// Each has the mode of its most closed file.
    volumes: Vec<(Name, Option<Key>, u32)>,
    /// The folders and numbers of whole shots.
    shots: Vec<(Key, Option<i64>)>,
    /// All that those volumes and shots have.
    files: Vec<Known>,
    /// Each has the mode of its most open file. The source's own is the empty key.
    folders: Vec<(Key, u32)>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    Look,
    Close,
    /// Also opens what is more closed than its source.
    Follow,
}

/// A revision, with the mode that it has at the source now.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Known {
    key: Key,
    sequence: u64,
    size: u64,
    mtime_ns: i64,
    mode: u32,
    /// Whether the file at its path is to be checked.
    shown: bool,
}

#[derive(Serialize)]
pub struct TooOpen {
    /// Below the store. A folder's ends in `/`.
    path: Key,
    reason: String,
    /// Why it couldn't be closed.
    failed: Option<Error>,
}

#[derive(Serialize)]
pub struct Found {
    too_open: Vec<TooOpen>,
}

pub fn modes(args: Args, call: &Call) -> Result<Found> {
    let (store, check) = (&args.store, &|| call.check());
    let format = store.known(call)?.store_format;
    let Some(top) = store.directory() else {
        let message = format!("{store} has no modes: its bucket's policy says who may read it");
        return Err(Error::bad_request(message));
    };
    let receipts = match args.action {
        Action::Look => Receipts::list(store, &args.source, check)?,
        _ => Receipts::lock(store, &args.source, check, call)?,
    };
    let mut by_key = HashMap::<_, Vec<_>>::new();
    for file in &args.files {
        by_key.entry(&file.key).or_default().push(file);
    }
    let checker = Checker {
        args: &args,
        top,
        store: disk::open(top)?,
        access: store.access(call)?,
        by_key,
        check,
    };
    let mut found = checker.folders(format)?;
    found.extend(match format {
        Format::Files => checker.files()?,
        Format::Volumes => checker.images()?,
    });
    found.extend(checker.receipts(&receipts)?);
    found.extend(checker.records()?);
    if args.action == Action::Follow {
        found.extend(checker.out_of_reach(format, &receipts)?);
    }
    if args.action != Action::Look {
        syncfs(&checker.store).at("sync", top)?;
    }
    store.known(call).map(|_| Found { too_open: found })
}

struct Checker<'a> {
    args: &'a Args,
    top: &'a Path,
    store: File,
    access: Access,
    by_key: HashMap<&'a Key, Vec<&'a Known>>,
    check: Check<'a>,
}

impl Checker<'_> {
    fn folders(&self, format: Format) -> Result<Vec<TooOpen>> {
        let (source, mut folders) = (&*self.args.source, Vec::new());
        for (key, mode) in &self.args.folders {
            if format == Format::Files || key.is_empty() {
                folders.push((below(source, &names::folder_path(key)), *mode, true));
            }
            if key.is_empty() {
                for own in [receipts_directory(source), shots_directory(source)] {
                    folders.push((own.trim_end_matches('/').into(), *mode, true));
                }
            }
        }
        // They may have a copy of any file.
        let all = self.args.volumes.iter().fold(0o777, |all, one| all & one.2);
        for own in [
            format!("{OWN}/superseded/{source}"),
            assembly::directory(source),
        ] {
            folders.push((own.into(), all, false));
        }
        self.each(&folders, |root, (path, mode, opens)| {
            self.check_path(root, path, FileKind::Directory, *mode, |_| *opens)
        })
    }

    /// The folders that a person has moved and replaced by links. They may come back as they were.
    fn out_of_reach(&self, format: Format, receipts: &Receipts) -> Result<Vec<TooOpen>> {
        let source = &*self.args.source;
        let mut folders = BTreeMap::new();
        for (key, _) in &self.args.folders {
            let name = key.strip_suffix(b"/").map(|name| Key(name.into()));
            if format == Format::Files || name.is_none() {
                folders.insert(below(source, &names::folder_path(key)), name);
            }
        }
        for (volume, campaign, _) in self.args.volumes.iter().filter(|_| format != Format::Files) {
            let image = image::path(source, campaign.as_ref(), volume);
            folders.insert(names::split(&image).0.to_vec(), None);
        }
        let (mut found, mut root) = (Vec::new(), Beneath::new(&self.store));
        for (path, name) in folders {
            let kind = root.stat(&path).ok().flatten().as_ref().and_then(kind_of);
            // The source's own link may have taken the folder's name.
            if kind == Some(FileKind::Symlink) && !name.map_or(Ok(false), |n| receipts.has(&n))? {
                found.push(TooOpen {
                    path: Key([&path[..], b"/"].concat()),
                    reason: "it is behind a link".into(),
                    failed: Some(obstructed()),
                });
            }
        }
        Ok(found)
    }

    fn files(&self) -> Result<Vec<TooOpen>> {
        let shown = Vec::from_iter(self.args.files.iter().filter(|file| file.shown));
        self.each(&shown, |root, file| {
            let mut path = below(&self.args.source, &names::path(&file.key));
            if root.stat(&path)?.as_ref().and_then(kind_of) != Some(FileKind::File) {
                path = below(&self.args.source, &names::clash_path(&file.key));
            }
            // Another revision may have the path, and be more closed.
            let is_it = |s: &Stat| (s.st_size as u64, mtime_ns(s)) == (file.size, file.mtime_ns);
            self.check_path(root, &path, FileKind::File, file.mode, is_it)
        })
    }

    fn images(&self) -> Result<Vec<TooOpen>> {
        self.each(&self.args.volumes, |root, (volume, campaign, mode)| {
            let path = image::path(&self.args.source, campaign.as_ref(), volume);
            self.check_own(root, &path, [*mode])
        })
    }

    fn receipts(&self, receipts: &Receipts) -> Result<Vec<TooOpen>> {
        let volumes = HashMap::<_, _>::from_iter(self.args.volumes.iter().map(|v| (&*v.0, v.2)));
        let names = Vec::from_iter(
            receipts
                .names()
                .filter(|n| volumes.contains_key(&*n.volume)),
        );
        let read = receipts.read(
            |name| volumes.contains_key(&*name.volume),
            |name, receipt| {
                let (summary, manifest) = receipt.whole()?;
                let modes = Vec::from_iter(manifest.files.iter().map(|file| self.mode_of(file)));
                let excerpts =
                    excerpts::of(&name.text, (&summary, &manifest), &modes, self.access)?;
                Ok((modes, excerpts))
            },
        )?;
        let (mut found, mut root) = (Vec::new(), Beneath::new(&self.store));
        for (name, read) in names.into_iter().zip(read) {
            let mut paths = vec![receipts_directory(&self.args.source) + &name.text];
            if read.is_err() {
                // Nothing tells what they should have now, so they close with it.
                paths.extend(excerpts::paths(&self.args.source, &name.text));
            }
            let (modes, excerpts) = read.unwrap_or_else(|_| (vec![volumes[&*name.volume]], vec![]));
            // First, so that the open files are in reach all the time.
            for excerpt in excerpts {
                found.extend(self.renew(excerpt)?);
            }
            for path in paths {
                let checked = self.check_own(&mut root, path.as_bytes(), modes.clone());
                found.extend(checked.at("examine", &self.top.join(path))?);
            }
        }
        Ok(found)
    }

    /// An excerpt is too open if it names a file that has been closed since.
    fn renew(&self, excerpt: excerpts::Excerpt) -> Result<Option<TooOpen>> {
        let path = self.top.join(&excerpt.path);
        let text = disk::read(&path)?;
        let mode = path.metadata().map(|found| found.mode()).unwrap_or(0);
        if text == excerpt.text && mode & 0o077 & !excerpt.access.file_mode() == 0 {
            return Ok(None);
        }
        let path = Key(excerpt.path.clone().into());
        if self.args.action != Action::Look {
            excerpt.write(&self.args.store, self.top, self.check)?;
        }
        Ok(text.map(|_| TooOpen {
            path,
            reason: "this excerpt of a receipt names files that its readers may no longer read"
                .into(),
            failed: None,
        }))
    }

    fn records(&self) -> Result<Vec<TooOpen>> {
        let Args {
            store,
            source,
            shots,
            ..
        } = self.args;
        let records = Records::of_shots(store, source, shots.iter().map(|s| s.1), self.check)?;
        let hashes = HashSet::<_>::from_iter(shots.iter().map(|shot| folder_hash(&shot.0)));
        let read = records.read(
            |name| hashes.contains(&name.folder_hash),
            |record| {
                Ok(Vec::from_iter(
                    record.files.iter().map(|m| self.mode_of(&m.file)),
                ))
            },
        )?;
        let names = records.names().filter(|n| hashes.contains(&n.folder_hash));
        let paths = Vec::from_iter(names.map(|name| records.path(name)).zip(read));
        let any_file = || Vec::from_iter(self.args.files.iter().map(|file| file.mode));
        self.each(&paths, |root, (path, modes)| {
            let modes = modes.clone().unwrap_or_else(|_| any_file());
            self.check_own(root, path.as_bytes(), modes)
        })
    }

    /// A revision that the caller didn't give is no more open than its key's others.
    fn mode_of(&self, file: &Revision) -> u32 {
        let known = || self.by_key.get(&file.key).into_iter().flatten();
        match known().find(|known| known.sequence == file.sequence) {
            Some(known) => known.mode,
            None => known().fold(file.mode, |mode, known| mode & known.mode),
        }
    }

    fn each<T: Sync>(
        &self,
        items: &[T],
        check_path: impl Fn(&mut Beneath, &T) -> io::Result<Option<TooOpen>> + Sync,
    ) -> Result<Vec<TooOpen>> {
        let start = || Beneath::new(&self.store);
        let found = parallel::map_runs(items, start, |root, item| {
            (self.check)()?;
            match check_path(root, item) {
                // Reading it will show that.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(None),
                outcome => outcome.at("examine the modes in", self.top),
            }
        })?;
        Ok(found.into_iter().flatten().collect())
    }

    /// For an image, a receipt or a record, which has files with these modes.
    fn check_own(
        &self,
        root: &mut Beneath,
        path: &[u8],
        modes: impl IntoIterator<Item = u32>,
    ) -> io::Result<Option<TooOpen>> {
        let mode = readers_of_all(modes);
        if self.args.action == Action::Follow && root.stat(path)?.is_some() {
            self.access.of(mode).admit(root.parent(path)?.0)?;
        }
        self.check_path(root, path, FileKind::File, mode, |_| true)
    }

    /// `mode` is that at the source. `opens` says whether what is there may also be opened.
    fn check_path(
        &self,
        root: &mut Beneath,
        path: &[u8],
        kind: FileKind,
        mode: u32,
        opens: impl Fn(&Stat) -> bool,
    ) -> io::Result<Option<TooOpen>> {
        let Some(stat) = root.stat(path)?.filter(|stat| kind_of(stat) == Some(kind)) else {
            return Ok(None);
        };
        let (access, is_folder) = (self.access.of(mode), kind == FileKind::Directory);
        let (found, excess) = (stat.st_mode & 0o777, access.excess(&stat));
        let wanted = 0o777
            & if is_folder {
                access.folder_mode()
            } else {
                access.file_mode()
            };
        let opens = self.args.action == Action::Follow && found != wanted && opens(&stat);
        let mut change = || {
            let opened = root.open(path, OFlags::RDONLY)?;
            access.close(&opened)?;
            match (opens, is_folder) {
                (false, _) => Ok(()),
                (true, true) => access.admit(opened),
                (true, false) => access.apply(opened),
            }
        };
        let changes = opens || (excess != 0 && self.args.action != Action::Look);
        let failed = changes.then(&mut change).and_then(Result::err);
        Ok((excess != 0).then(|| TooOpen {
            path: Key([path, if is_folder { b"/" } else { b"" }].concat()),
            reason: match found & 0o077 & !wanted {
                0 => format!("its mode {found:03o} is for another group than store_group"),
                _ => format!("it has the mode {found:03o}, and its source allows {wanted:03o}"),
            },
            failed: failed.map(|errno| Error::io("close it", &errno.into())),
        }))
    }
}
