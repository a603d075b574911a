//! `lay_out`: fixes a volume's names, sizes and offsets, and reads no data.

use serde::{Deserialize, Serialize};

use super::omit::{self, Present};
use crate::error::{Code, Error, Result};
use crate::os::parallel;
use crate::protocol::paths::{Absolute, Name};
use crate::protocol::{Call, Failed};
use crate::source;
use crate::spool::Slot;
use crate::spool::read_rate::ReadRate;
use crate::store::settings::Store;
use crate::transit::journal::Journal;
use crate::transit::layout::{self, Layout, Note, Origin, Place, Whereabouts};
use crate::volume::entry::Entry;
use crate::volume::input::{Input, ReadFrom};
use crate::volume::key::Key;
use crate::volume::manifest::{self, Manifest};
use crate::volume::revision::Revision;

/// In the volume's directory, the files that were fetched from a store in S3.
pub const FETCHED: &str = "fetched";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    slot: Slot,
    source: Name,
    source_url: String,
    campaign: Option<Key>,
    root: Option<Absolute>,
    #[serde(default)]
    follow: bool,
    store: Option<Store>,
    read_rate: Option<ReadRate>,
    /// The downloads are yet to come.
    #[serde(default)]
    before_staging: bool,
    files: Vec<Entry>,
    #[serde(default)]
    present: Present,
}

#[derive(Serialize)]
pub struct LaidOut {
    layout_hash: String,
    /// How many revisions it has.
    count: usize,
    /// The bytes that are borrowed, or that the destinations take from earlier copies or drafts.
    reused: u64,
    /// The ids of the files that were left out.
    left_out: Vec<u64>,
    /// By id, where the data ends of each file that ends with a hole.
    data_ends: Vec<(u64, u64)>,
}

pub fn lay_out(mut args: Args, call: &Call) -> Result<LaidOut> {
    for entry in &mut args.files {
        entry.file.blake3 = entry.blake3.unwrap_or(entry.file.blake3);
    }
    let files = Vec::from_iter(args.files.iter().map(|entry| entry.file.clone()));
    let mut manifest = Manifest {
        format: manifest::format_for(&files),
        volume: args.slot.volume.clone(),
        source: args.source,
        source_url: args.source_url,
        campaign: args.campaign,
        files,
    };
    manifest.check_limits()?;

    let claim = args.slot.claim(call)?;
    let (slot, check) = (claim.directory(), &|| claim.check());
    let files = match (&args.root, &args.store) {
        (Some(root), None) => Whereabouts::Source {
            root: root.to_path_buf(),
            follow: args.follow,
        },
        (None, None) => Whereabouts::Staged,
        (None, Some(store)) => {
            let room = slot.join(FETCHED);
            args.files.retain(|entry| !entry.file.is_borrowed());
            store.read_from(&manifest.source, &args.files, &room, check, call)?
        }
        (Some(_), Some(_)) => {
            let message = "bad arguments for lay_out: both root and store";
            return Err(Error::bad_request(message));
        }
    };
    let is_folder = |file: &Revision| file.kind == crate::os::stat::FileKind::Directory;
    let staged = matches!(files, Whereabouts::Staged);
    if staged && (args.before_staging || manifest.files.iter().all(is_folder)) {
        source::make_staged(&claim)?;
    }
    let from = Some(files.open(slot)?).filter(|_| !args.before_staging);
    let left_out;
    (manifest.files, left_out) = sort_out(manifest.files, from.as_ref(), call)?;
    manifest::lay_out(&mut manifest.files)?;
    let holes = omit::holes(&manifest.files, from.as_ref(), call)?;
    let survey = args.present.survey(slot)?;
    let omitted = args
        .present
        .omit(&manifest.files, &holes, survey.as_ref())?;
    let layout = Layout { manifest, omitted };
    let (text, laid_out) = (layout.to_bytes()?, &layout.manifest.files);

    // After a retry the next site may be reading the same layout already.
    let layout_hash = blake3::hash(&text).to_string();
    match layout::read(slot, &layout_hash)? {
        Some(_) if Place::load(slot) == Ok(None) => Journal::reopen(slot)?,
        Some(_) => layout::discard_draft(slot)?,
        None => layout::clear(slot)?,
    }
    if let Some(survey) = survey {
        survey.hand_over(laid_out, &Journal::open(slot, &layout_hash)?)?;
    }
    let origin = Origin {
        files,
        // It protects the source, so it applies only when that is read.
        read_rate: args.root.and(args.read_rate),
        left_out,
    };
    origin.save(slot)?;
    layout::write(slot, &text)?;
    let cut = layout.cut();
    let pieces = layout.omitted.reused.iter().cloned().flatten();
    let reused = pieces.map(|number| cut.piece(number).bytes.len() as u64);
    let data_ends = laid_out.iter().zip(&holes).filter_map(|(file, holes)| {
        let last = holes.last().filter(|hole| hole.end == file.size)?;
        Some((file.id, last.start))
    });
    Ok(LaidOut {
        layout_hash,
        count: laid_out.len(),
        reused: reused
            .chain(laid_out.iter().map(|file| file.size - file.room()))
            .sum(),
        left_out: origin.left_out.iter().map(|failed| failed.id).collect(),
        data_ends: data_ends.collect(),
    })
}

/// Separates the files that are worth reading from those that are known to be bad by now.
pub fn sort_out(
    files: Vec<Revision>,
    from: Option<&ReadFrom>,
    call: &Call,
) -> Result<(Vec<Revision>, Vec<Failed>)> {
    let checks = parallel::map_runs(
        &files,
        || from.map(Input::new),
        |input, file| {
            call.check()?;
            Ok(match file.flaw() {
                Some(flaw) => Err(Failed::new(file.id, Code::Unreadable, flaw)),
                None if file.is_borrowed() => Ok(()),
                None => input.as_mut().map_or(Ok(()), |input| input.check(file)),
            })
        },
    )?;
    let (mut good, mut left_out) = (Vec::new(), Vec::new());
    for (file, check) in files.into_iter().zip(checks) {
        match check {
            Ok(()) => good.push(file),
            Err(reason) => left_out.push(reason),
        }
    }
    Ok((good, left_out))
}
