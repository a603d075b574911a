//! `records_holdings`: what a store's receipts list, and which of that is really there.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use rustix::fs::{Mode, fchmod};
use serde::{Deserialize, Serialize};

use super::presence::{Presence, Subject};
use crate::audit::reader::Reader;
use crate::audit::receipt::{self, Intact};
use crate::error::Result;
use crate::os::beneath::Beneath;
use crate::os::disk;
use crate::protocol::Call;
use crate::protocol::paths::Name;
use crate::store::damage::Flaw;
use crate::store::layout::{evicted_directory, receipts_directory, shots_directory};
use crate::store::receipts::excerpts::{self, closed_since};
use crate::store::released::Released;
use crate::store::settings::{Format, Store};
use crate::store::shots::records::Records;
use crate::volume::checksum::Evidence;
use crate::volume::erofs;
use crate::volume::key::Key;
use crate::volume::revision::Revision;

const FILES_IN_AN_EVENT: usize = 2000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    store: Store,
    source: Name,
    /// Volumes to skip.
    known: HashSet<String>,
    /// Volumes to hash, however they look.
    suspects: HashSet<String>,
    full: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Event<'a> {
    Files(&'a [Listed<'a>]),
    /// It follows the volume's files.
    Volume {
        name: &'a str,
        campaign: Option<&'a Key>,
        manifest_hash: String,
        published_at: u64,
        image_size: u64,
    },
    Unreadable {
        receipt: String,
        reason: String,
    },
    /// The volumes that were removed whole.
    Evicted(&'a BTreeSet<String>),
}

#[derive(Serialize)]
struct Listed<'a> {
    #[serde(flatten)]
    file: &'a Revision,
    evidence: Option<&'a Evidence>,
    /// Where that isn't its key.
    path: Option<Key>,
    /// Why the store doesn't hold it.
    absent: Option<String>,
    /// Whether the store once held it.
    lost: bool,
    /// Whether it was never shown, and only kept.
    late: bool,
    evicted: bool,
    /// The bits of its mode that the source has taken away since it was packed.
    closed: u32,
    moved_to: Option<&'a Key>,
}

pub fn list(args: Args, call: &Call) -> Result<()> {
    let format = args.store.existing(call)?.store_format;
    let reader = Reader::new(&args.store, None, call)?;
    let marks = args.store.names(&evicted_directory(&args.source), call)?;
    let evicted = BTreeSet::from_iter(marks.iter().map(|m| String::from_utf8_lossy(m).into()));
    call.event(&Event::Evicted(&evicted));
    let mut volumes = BTreeMap::<_, Vec<_>>::new();
    for name in receipt::names(&reader, &args.source)? {
        if !args.known.contains(&name.volume) && !evicted.contains(&name.volume) {
            volumes.entry(name.volume).or_default().push(name.text);
        }
    }
    let mut volumes = Vec::from_iter(volumes.into_values());
    // The oldest first, so that the catalog's ids rise as they did.
    volumes.sort();
    for names in volumes {
        if let Some((name, intact)) = latest(&reader, &args.source, names)? {
            report(&args, &reader, format, &name, &intact)?;
        }
    }
    Ok(())
}

/// A volume that was packed again has several receipts. If one is damaged, it may be the last.
fn latest(reader: &Reader, source: &str, names: Vec<String>) -> Result<Option<(String, Intact)>> {
    let read = receipt::read(reader, source, &Vec::from_iter(names.iter().map(|n| &**n)))?;
    let (count, mut found) = (names.len(), Vec::new());
    for (name, outcome) in names.into_iter().zip(read) {
        let receipt = format!("{}{name}", receipts_directory(source));
        let reason = match outcome {
            Ok(intact) if *intact.sealed.manifest.source == *source => {
                found.push((receipt, intact));
                continue;
            }
            Ok(intact) => format!("it is one of the source {}", intact.sealed.manifest.source),
            Err(damage) => {
                if damage.flaw == Flaw::Receipt {
                    make_private(reader.store, source, &name)?;
                }
                damage.reason
            }
        };
        reader.call.event(&Event::Unreadable { receipt, reason });
    }
    found.sort_by_key(|(_, intact)| intact.summary.published_at);
    Ok(found.pop().filter(|_| found.len() + 1 == count))
}

/// The catalog won't learn which files this receipt names, so it could never close with them.
fn make_private(store: &Store, source: &str, name: &str) -> Result<()> {
    let Some(top) = store.directory() else {
        return Ok(());
    };
    let opened = disk::open(top)?;
    let mut root = Beneath::new(&opened);
    for path in excerpts::paths(source, name).chain([receipts_directory(source) + name]) {
        if let Some(file) = root.open_plain(path.as_bytes()) {
            // The rebuild reports it either way, and must also work on a read-only disk.
            let _ = fchmod(file, Mode::RUSR | Mode::WUSR);
        }
    }
    Ok(())
}

fn report(
    args: &Args,
    reader: &Reader,
    format: Format,
    receipt: &str,
    intact: &Intact,
) -> Result<()> {
    let Intact { summary, sealed } = intact;
    let (manifest, fates) = (&sealed.manifest, &summary.fates);
    let [failed, evicted, late, hidden] =
        [&fates.failed, &fates.evicted, &fates.late, &fates.hidden].map(HashSet::<&u64>::from_iter);
    let revealed = revealed(reader, &args.source, &manifest.files, &hidden)?;
    let never_held = |file: &Revision| match &file.id {
        id if failed.contains(id) => Some("the store did not get it"),
        id if late.contains(id) && format == Format::Volumes => Some("it came as superseded"),
        id if hidden.contains(id) && !revealed.contains_key(id) => Some("no shot record names it"),
        _ => None,
    };
    let suspect = args.full || args.suspects.contains(&*manifest.volume);
    let expected = manifest.files.iter().filter(|f| never_held(f).is_none());
    let subjects = Vec::from_iter(expected.map(|file| Subject {
        file,
        // What is at a late revision's path is older than the receipt, and yet another file.
        suspect: suspect || (format == Format::Files && late.contains(&file.id)),
        record: revealed.get(&file.id).map(|path| &**path),
    }));
    let image_size = match format == Format::Volumes || fates.adopted.len() < manifest.files.len() {
        true => manifest.data_end() + erofs::frame(manifest, &sealed.text).tail.len() as u64,
        false => 0,
    };
    let presence = Presence {
        reader,
        receipt,
        published_at: summary.published_at,
        released: (args.store.directory()).and_then(|top| Released::of(top, &manifest.volume)),
    };
    let mut found = match format {
        Format::Files => presence.of_files(&args.source, &subjects)?,
        Format::Volumes => presence.in_image(sealed, image_size, &subjects)?,
    }
    .into_iter();

    let mut closed = match args.store.directory() {
        Some(top) => closed_since(top, receipt, manifest, args.store.access(reader.call)?)?,
        None => Vec::new(),
    }
    .into_iter();
    let evidence = HashMap::<_, _>::from_iter(fates.adopted.iter().map(|(id, how)| (id, how)));
    let moved = HashMap::<_, _>::from_iter(fates.moved.iter().map(|(id, key)| (id, key)));
    for files in manifest.files.chunks(FILES_IN_AN_EVENT) {
        let listed = files.iter().map(|file| {
            let reason = never_held(file);
            let seen = reason.is_none().then(|| found.next()).flatten();
            let (path, damage) = seen.map_or((None, None), |seen| (seen.path, seen.damage));
            Listed {
                file,
                evidence: evidence.get(&file.id).copied(),
                path,
                lost: damage.is_some() && !late.contains(&file.id),
                late: late.contains(&file.id) && !failed.contains(&file.id),
                evicted: evicted.contains(&file.id),
                closed: closed.next().unwrap_or(0),
                moved_to: moved.get(&file.id).copied(),
                absent: reason.map(Into::into).or(damage),
            }
        });
        reader.call.event(&Event::Files(&Vec::from_iter(listed)));
    }
    // The caller must not take part of a volume for the whole.
    reader.call.check()?;
    reader.call.event(&Event::Volume {
        name: &manifest.volume,
        campaign: manifest.campaign.as_ref(),
        manifest_hash: summary.manifest_hash.to_string(),
        published_at: summary.published_at,
        image_size,
    });
    Ok(())
}

/// The ids of the hidden revisions that their folder's newest record names, with its path.
fn revealed(
    reader: &Reader,
    source: &str,
    files: &[Revision],
    hidden: &HashSet<&u64>,
) -> Result<HashMap<u64, Arc<str>>> {
    if hidden.is_empty() {
        return Ok(HashMap::new());
    }
    let check = || reader.call.check();
    let shots = files.iter().filter(|file| hidden.contains(&file.id));
    let records = Records::of_shots(reader.store, source, shots.map(|file| file.shot), &check)?;
    let named = records.newest().read(
        |_| true,
        |record| {
            let path = Arc::from(shots_directory(source) + &record.name().text());
            let named = record.files.iter().filter_map(|member| {
                let at = files.binary_search_by(|file| file.key.cmp(&member.file.key));
                let file = &files[at.ok()?];
                let same = hidden.contains(&file.id) && file.blake3 == member.file.blake3;
                same.then(|| (file.id, Arc::clone(&path)))
            });
            Ok(Vec::from_iter(named))
        },
    )?;
    // A damaged record names nothing.
    Ok(named.into_iter().flatten().flatten().collect())
}
