//! The local half of `shotrelay get`: checks what came out of a store, and gives it its name.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File};
use std::io::{self, Read};

use rustix::fs::{AtFlags, OFlags, symlinkat, syncfs, utimensat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::error::{Code, Context, Error, Result};
use crate::os::beneath::{self, Beneath, list};
use crate::os::permissions::Access;
use crate::os::scratch::Scratch;
use crate::os::stat::FileKind;
use crate::os::{disk, durable, parallel};
use crate::protocol::paths::Absolute;
use crate::protocol::{Call, Done, Failed};
use crate::store::damage::DAMAGED;
use crate::store::stored::{Held, alike, hash_at};
use crate::volume::key::Key;
use crate::volume::names::{self, Tree};
use crate::volume::revision::{Revision, timestamps};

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
    /// The ids to put in place. The others only claim their paths.
    ids: HashSet<u64>,
    /// If given, `ids` are all that it holds, and it appears whole or not at all.
    folder: Option<Key>,
}

#[derive(Default, Serialize)]
pub struct Kept {
    /// With their paths below `into`.
    kept: Vec<(u64, Key)>,
    absent: Vec<u64>,
    failed: Vec<Failed>,
    /// Why the folder can't have its name.
    refused: Option<String>,
}

enum Fate {
    Kept,
    Absent,
    Failed(String),
}

/// Revisions with their paths.
type Placed<'a> = [(&'a Revision, Vec<u8>)];

pub fn keep(args: KeepArgs, call: &Call) -> Result<Kept> {
    let files: Vec<_> = args.files.into_iter().map(|held| held.file).collect();
    let paths = Tree::of(&files).paths;
    let mut placed: Vec<_> = files.iter().zip(paths).collect();
    placed.retain(|(file, _)| args.ids.contains(&file.id));
    let (scratch, into) = (disk::open(&args.scratch)?, disk::open(&args.into)?);
    // The data must be on the disk before it has a name.
    syncfs(&scratch).at("sync", &args.scratch)?;
    let Some(folder) = &args.folder else {
        return keep_each(&scratch, &into, &placed, call);
    };
    let kept = keep_folder(&scratch, &into, &names::folder_path(folder), &placed, call);
    call.check()?;
    Ok(kept.unwrap_or_else(|error| Kept::refusing(explain(&error))))
}

impl Kept {
    fn refusing(reason: String) -> Self {
        Self {
            refused: Some(reason),
            ..Self::default()
        }
    }
}

fn keep_each(scratch: &File, into: &File, placed: &Placed, call: &Call) -> Result<Kept> {
    let fates = parallel::map(
        placed,
        || Beneath::new(into),
        |into, (file, path)| {
            let fate = keep_one(scratch, into, file, path, call);
            call.check()?;
            Ok(fate.unwrap_or_else(|error| Fate::Failed(explain(&error))))
        },
    )?;
    let mut result = Kept::default();
    for (&(&Revision { id, .. }, ref path), fate) in placed.iter().zip(fates) {
        match fate {
            Fate::Kept => result.kept.push((id, Key(path.clone()))),
            Fate::Absent => result.absent.push(id),
            Fate::Failed(reason) => result.failed.push(Failed::new(id, Code::Corrupt, reason)),
        }
    }
    Ok(result)
}

fn explain(error: &io::Error) -> String {
    match Errno::from_io_error(error) {
        Some(Errno::NOTDIR) => {
            "a file or symlink has the name of one of its directories; move that away".into()
        }
        _ => Error::io("put it in place", error).message,
    }
}

/// Builds the folder in the scratch directory, and renames it. One that is there is only checked,
/// since adding to it could mix two versions.
fn keep_folder(
    scratch: &File,
    into: &File,
    folder: &[u8],
    placed: &Placed,
    call: &Call,
) -> io::Result<Kept> {
    let listing = list(&mut Beneath::new(into), folder, &|| call.check())?;
    if listing.len() > 1 {
        let tree = Tree::of(placed.iter().map(|(file, _)| *file));
        let inside = tree.directories.range(folder.to_vec()..);
        if BTreeSet::from_iter(inside.chain(&tree.paths))
            .into_iter()
            .eq(listing.keys())
        {
            let found = keep_each(scratch, into, placed, call).map_err(io::Error::other)?;
            if found.kept.len() == placed.len() {
                return Ok(found);
            }
        }
        let reason = "the directory has this folder with other contents, perhaps another version; \
                      move that away, or choose another directory";
        return Ok(Kept::refusing(reason.into()));
    }

    let name = disk::random_id().map_err(io::Error::other)?;
    let whole = beneath::enter(scratch, name.as_bytes(), Some(Access::default()))?.into();
    let mut result = keep_each(scratch, &whole, placed, call).map_err(io::Error::other)?;
    if result.kept.len() < placed.len() {
        result.kept.clear();
        return Ok(result);
    }
    syncfs(scratch)?;
    let readers = Access::default().of_any(placed.iter().map(|(file, _)| file.mode));
    Beneath::new(&whole).rename(folder, &mut Beneath::with_access(into, readers), folder)?;
    Ok(result)
}

fn keep_one(
    scratch: &File,
    into: &mut Beneath,
    file: &Revision,
    path: &[u8],
    call: &Call,
) -> io::Result<Fate> {
    into.for_mode(file.mode);
    if file.kind == FileKind::Directory {
        if !path.is_empty() {
            into.make_directory(path)?;
        }
        return Ok(Fate::Kept);
    }
    if let Some(found) = into.stat(path)? {
        if alike(&found, file)
            && hash_at(into, path, &found, &|| call.check())? == Some(file.blake3)
        {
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
        return Ok(Fate::Failed(format!("{DAMAGED}; get it from another site")));
    }
    let mut draft = drafts.open(name.as_bytes(), OFlags::RDONLY)?;
    if file.kind == FileKind::Symlink {
        let mut target = Vec::new();
        draft.read_to_end(&mut target)?;
        name.push_str(".link");
        symlinkat(target, scratch, &name)?;
    } else {
        Access::default().of(file.mode).apply(&draft)?;
    }
    utimensat(scratch, &name, &timestamps(file), AtFlags::SYMLINK_NOFOLLOW)?;
    let (parent, new_name) = into.make_parent(path)?;
    durable::rename_new(scratch, &name, parent, new_name)?;
    Ok(Fate::Kept)
}
