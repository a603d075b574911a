//! Gets a volume's borrowed files from the copies in a directory of files.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::{AtFlags, OFlags, futimens, linkat};

use super::context::Publishing;
use crate::error::{Code, Error, Outcome, Result};
use crate::os::beneath::Beneath;
use crate::os::stat::{FileKind, kind_of};
use crate::os::{disk, durable, holes, parallel};
use crate::store::damage::{DAMAGED, for_one};
use crate::store::read::find::locate;
use crate::store::read::find_in;
use crate::store::settings::Format;
use crate::transit::cut::Cut;
use crate::transit::draft::{Draft, numbered};
use crate::transit::pass::Pass;
use crate::transit::reader::Reader;
use crate::volume::input::Location;
use crate::volume::manifest;
use crate::volume::revision::{Revision, timestamps};

/// The borrowed files, as numbered files in a scratch folder.
pub struct Borrowed {
    pub folder: File,
    /// By id, the file's number there, if it has the right hash.
    pub files: HashMap<u64, Outcome<usize>>,
    /// By their index in the manifest, those that share an older revision's inode.
    linked: Vec<(usize, usize)>,
}

impl Borrowed {
    pub fn gather(publishing: &Publishing, top: &Path, folder: &Path) -> Result<Self> {
        let &Publishing {
            store,
            manifest,
            bases,
            check,
            call,
            ..
        } = publishing;
        let all = manifest.files.iter().enumerate();
        let borrowed = Vec::from_iter(all.filter(|(_, file)| file.is_borrowed()));
        let as_own = borrowed.iter().map(|&(_, file)| Revision {
            lies_in: Vec::new(),
            ..file.clone()
        });
        let mut as_own = Vec::from_iter(as_own);
        manifest::lay_out(&mut as_own)?;
        let draft = Draft::make_files(Cut::of(&as_own).into(), folder)?;
        let held = locate(store, Format::Files, &manifest.source, &bases.copies, check)?;
        let sequences =
            HashMap::<_, _>::from_iter(held.iter().map(|h| (h.file.id, h.file.sequence)));
        let ((opened, locations), folder) = (
            find_in(
                top,
                &manifest.source,
                Format::Files,
                (&bases.copies, &held),
                check,
            )?,
            disk::open(folder)?,
        );

        let start = || (Beneath::new(&opened), Beneath::new(&folder));
        let jobs = Vec::from_iter(as_own.iter().enumerate());
        let taken = parallel::map(&jobs, start, |(store, folder), &(number, file)| {
            check()?;
            let Some(Ok(location)) = locations.get(&file.id) else {
                return Ok(Err(missing()));
            };
            let name = numbered(number).into_bytes();
            match take(
                store,
                location,
                (folder, &name),
                file,
                bases.linkable.contains(&file.id),
            ) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Err(missing())),
                Ok(false) => for_one(
                    file,
                    finish(publishing, folder, &name, file).map(|()| false),
                ),
                outcome => for_one(file, outcome),
            }
        })?;

        let hashes = Pass::new(&Reader::Draft(draft.into(), true), check, call)
            .run()?
            .hashes;
        let (mut files, mut linked) = (HashMap::new(), Vec::new());
        for (number, ((&(index, file), taken), hash)) in
            borrowed.iter().zip(taken).zip(hashes).enumerate()
        {
            if taken == Ok(true) && sequences[&file.id] <= file.sequence {
                linked.push((index, number));
            }
            let right = (hash == Ok(file.blake3)).then_some(number);
            files.insert(
                file.id,
                taken.and(right.ok_or_else(|| Error::permanent(Code::Checksum, DAMAGED))),
            );
        }
        Ok(Self {
            folder,
            files,
            linked,
        })
    }

    /// Gives the shared inodes their new modes and times, now that it is known which are not late.
    pub fn finish(
        &self,
        publishing: &Publishing,
        outcomes: &mut [Outcome],
        late: &[bool],
    ) -> Result<()> {
        let mut folder = Beneath::new(&self.folder);
        for &(index, number) in &self.linked {
            let file = &publishing.manifest.files[index];
            if outcomes[index].is_ok() && !late[index] {
                (publishing.check)()?;
                outcomes[index] = for_one(
                    file,
                    finish(publishing, &mut folder, numbered(number).as_bytes(), file),
                )?;
            }
        }
        Ok(())
    }
}

fn missing() -> Error {
    Error::permanent(
        Code::Gone,
        "the store's copy is missing, or has another size",
    )
}

/// Links or copies the store's copy, and tells whether it has linked it.
fn take(
    store: &mut Beneath,
    location: &Location,
    (folder, name): (&mut Beneath, &[u8]),
    file: &Revision,
    may_link: bool,
) -> io::Result<bool> {
    let path = location.hidden.as_ref().unwrap_or(&location.path);
    let found = store.stat(path)?;
    if !found.is_some_and(|s| kind_of(&s) == Some(FileKind::File) && s.st_size as u64 == file.size)
    {
        return Err(io::ErrorKind::NotFound.into());
    }
    let ((from, old), (into, new)) = (store.parent(path)?, folder.parent(name)?);
    if may_link && linkat(from, old, into, new, AtFlags::empty()).is_ok() {
        return Ok(true);
    }
    let copy = folder.open(name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
    holes::copy(&store.open(path, OFlags::RDONLY)?, &copy)?;
    durable::close(copy).map(|()| false)
}

fn finish(
    publishing: &Publishing,
    folder: &mut Beneath,
    name: &[u8],
    file: &Revision,
) -> io::Result<()> {
    let opened = folder.open(name, OFlags::RDONLY)?;
    publishing.access.of(file.mode).apply(&opened)?;
    futimens(&opened, &timestamps(file))?;
    durable::finish(opened)
}
