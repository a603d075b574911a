//! The near end of `shotrelay get`: checks what came out of a store, and gives it its name.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read};

use rustix::fs::{AtFlags, Mode, OFlags, RenameFlags, fchmod, linkat, renameat_with};
use rustix::fs::{symlinkat, syncfs, utimensat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::beneath::Beneath;
use crate::error::{Context, Error, Result};
use crate::key::Key;
use crate::paths::Absolute;
use crate::protocol::{Call, Done, Failed};
use crate::scratch::Scratch;
use crate::source::kind_of;
use crate::store::{Held, hash_at, timestamps};
use crate::volume::manifest::{FileKind, Revision};
use crate::volume::names::Tree;
use crate::{disk, parallel};

/// No key gets this name.
const WORK: &str = "%shotrelay%get";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ScratchArgs {
    into: Absolute,
}

/// Holds a scratch directory until the call is cancelled, so it goes however the caller ends.
pub fn scratch(args: ScratchArgs, call: &Call) -> Result<Done> {
    let work = args.into.join(WORK);
    fs::create_dir_all(&work).at("make", &work)?;
    let held = Scratch::new(&work, call).and_then(|scratch| {
        let path = Key(scratch.path().as_os_str().as_encoded_bytes().into());
        call.event(&serde_json::json!({ "path": path }));
        call.wait_for(|| Ok(None))
    });
    // It stays while another call has a directory in it.
    let _ = fs::remove_dir(work);
    held
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeepArgs {
    /// Has the files under their ids, or some of them.
    scratch: Absolute,
    into: Absolute,
    files: Vec<Held>,
    /// The ids to see to. The others only claim their paths.
    ids: HashSet<u64>,
}

#[derive(Default, Serialize)]
pub struct Kept {
    /// With their paths below `into`.
    kept: Vec<(u64, Key)>,
    absent: Vec<u64>,
    failed: Vec<Failed>,
}

enum Fate {
    Kept,
    Absent,
    Failed(String),
}

pub fn keep(args: KeepArgs, call: &Call) -> Result<Kept> {
    let files: Vec<_> = args.files.into_iter().map(|held| held.file).collect();
    let paths = Tree::of(&files).paths;
    let mut placed: Vec<_> = files.iter().zip(paths).collect();
    placed.retain(|(file, _)| args.ids.contains(&file.id));
    let (scratch, into) = (disk::open(&args.scratch)?, disk::open(&args.into)?);
    // The data must be on the disk before it has a name.
    syncfs(&scratch).at("sync", &args.scratch)?;
    let fates = parallel::map(
        &placed,
        || Beneath::new(&into),
        |into, (file, path)| {
            let fate = keep_one(&scratch, into, file, path, call);
            call.check()?;
            Ok(
                fate.unwrap_or_else(|error| match Errno::from_io_error(&error) {
                    Some(Errno::NOTDIR) => Fate::Failed(
                        "a file or symlink has the name of one of its directories; move that away"
                            .into(),
                    ),
                    _ => Fate::Failed(Error::io("put it in place", &error).message),
                }),
            )
        },
    )?;
    let mut result = Kept::default();
    for ((&Revision { id, .. }, path), fate) in placed.into_iter().zip(fates) {
        match fate {
            Fate::Kept => result.kept.push((id, Key(path))),
            Fate::Absent => result.absent.push(id),
            Fate::Failed(reason) => result.failed.push(Failed { id, reason }),
        }
    }
    Ok(result)
}

fn keep_one(
    scratch: &File,
    into: &mut Beneath,
    file: &Revision,
    path: &[u8],
    call: &Call,
) -> io::Result<Fate> {
    if file.kind == FileKind::Directory {
        if !path.is_empty() {
            into.make_directory(path)?;
        }
        return Ok(Fate::Kept);
    }
    if let Some(found) = into.stat(path)? {
        let alike = kind_of(&found) == Some(file.kind) && found.st_size as u64 == file.size;
        if alike && hash_at(into, path, &found, &|| call.check())? == Some(file.blake3) {
            return Ok(Fate::Kept);
        }
        let reason = "another file has its path; move that away, or choose another directory";
        return Ok(Fate::Failed(reason.into()));
    }

    let (mut drafts, mut name) = (Beneath::new(scratch), file.id.to_string());
    let Some(found) = drafts.stat(name.as_bytes())? else {
        return Ok(Fate::Absent);
    };
    if hash_at(&mut drafts, name.as_bytes(), &found, &|| call.check())? != Some(file.blake3) {
        let reason = "the store's copy is damaged: its BLAKE3 hash isn't the receipt's; \
                      get it from another site";
        return Ok(Fate::Failed(reason.into()));
    }
    let mut draft = drafts.open(name.as_bytes(), OFlags::RDONLY)?;
    if file.kind == FileKind::Symlink {
        let mut target = Vec::new();
        draft.read_to_end(&mut target)?;
        name.push_str(".link");
        symlinkat(target, scratch, &name)?;
    } else {
        fchmod(&draft, Mode::from_raw_mode(file.permissions()))?;
    }
    utimensat(scratch, &name, &timestamps(file), AtFlags::SYMLINK_NOFOLLOW)?;
    let (parent, new_name) = into.make_parent(path)?;
    match renameat_with(scratch, &name, parent, new_name, RenameFlags::NOREPLACE) {
        // NFS has no such rename. A link replaces nothing either.
        Err(Errno::INVAL) => linkat(scratch, &name, parent, new_name, AtFlags::empty())?,
        outcome => outcome?,
    }
    Ok(Fate::Kept)
}
